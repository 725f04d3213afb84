"""What is fitted after the weights, in this order: temperature, priors, then thresholds or a conformal cut-off.

Each step drops what the later ones had set, since that was fitted to probabilities which no longer hold.
"""
