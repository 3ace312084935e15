// What the kernels for attention share.

#include "ops/outputs.cl"

// Whether a query gives zeros and not NaN, by the sum of its weights. `zeros` is 1 for a query
// whose keys are all masked, and 2 for any whose softmax is NaN.
#define GIVES_ZEROS(divisor) (zeros == 2 ? !((divisor) > 0) : zeros == 1 && (divisor) == 0)
