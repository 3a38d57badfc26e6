"""Each Python that a test starts runs this, since collecting garbage takes much of a short run."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
