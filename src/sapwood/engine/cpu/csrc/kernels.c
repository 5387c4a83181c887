// Sapwood's float32 kernels for CPUs, which native.py builds as one unit and calls through ctypes.
#include "head.h"
#include "layer.h"

// Return how many floats a vector has, which is the width of a packed weight's strips.
int lanes(void) { return LANES; }
