"""Losses on scores, targets laid against scores, and the linear map and loss in bounded memory."""
