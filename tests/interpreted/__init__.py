"""GPU code on CPU tensors, under Triton's interpreter. None of this is shipped."""
