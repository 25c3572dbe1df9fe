"""What the training scripts share. Scripts call this package; it never calls a script."""

import sys

from common._moved import MOVED, MovedModules

sys.meta_path.insert(0, MovedModules(MOVED))  # first, in case an old file lingers in a copy of this folder
