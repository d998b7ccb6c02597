"""A plugin for pytest that puts nonlin.special's functions into scipy.special."""

import nonlin.special
import scipy.special
from scipy._lib._array_api import xp_capabilities_table

for name in nonlin.special.__all__:
    ours, theirs = getattr(nonlin.special, name), getattr(scipy.special, name)
    # SciPy's tests look a function up here to learn which array libraries it takes.
    xp_capabilities_table[ours] = xp_capabilities_table.get(theirs)
    for module in (scipy.special, scipy.special._ufuncs):
        setattr(module, name, ours)
