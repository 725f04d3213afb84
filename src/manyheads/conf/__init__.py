"""The config groups. Add `pkg://manyheads.conf` to `hydra.searchpath` to use them in a tree of your own."""

from manyheads.commands.config import register_keys

register_keys()  # which some groups take their defaults from. Hydra imports this package before it reads any of them.
