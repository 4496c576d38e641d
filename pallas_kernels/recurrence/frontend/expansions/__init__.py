"""Operations that are written in simpler ones, so that the kernels need to know only those.

Most are ordinary JAX, on arrays at the caller's shapes. They take their primitive's parameters as
keywords. None may reshape an axis that it doesn't work along, as that axis may hold the rows.
"""
