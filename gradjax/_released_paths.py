"""Keeps the released paths of modules that have moved, because pickles name classes by them."""

import sys

from gradjax.core import gradient_stats
from gradjax.core.sharding import layout
from gradjax.transforms import window
from gradjax.transforms.noise import estimate, tracker

sys.modules["gradjax.core.layout"] = layout
sys.modules["gradjax.core.stats"] = gradient_stats
sys.modules["gradjax.transforms.averages"] = window
sys.modules["gradjax.transforms.noise_estimate"] = estimate
sys.modules["gradjax.transforms.noise_tracker"] = tracker
