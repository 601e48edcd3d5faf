"""One plain-torch reference per operator. Each computes in FP32 (float64 for float64 inputs) and does not cast back."""
