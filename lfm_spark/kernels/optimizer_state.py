"""The columns of the float32 (ids, 4) state array that accompanies each factor matrix."""

BIAS = 0
ACCUMULATOR = 1  # AdaGrad's sum of the squared gradients of the factors, starting at 1
BIAS_ACCUMULATOR = 2  # the same for the bias
REGULARIZATION = 3  # the L2 coefficient for each sample
