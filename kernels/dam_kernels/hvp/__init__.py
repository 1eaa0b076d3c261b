"""Dense inner gradients, in forms whose Hessian-vector products (HVPs) are cheap, or possible at all."""
