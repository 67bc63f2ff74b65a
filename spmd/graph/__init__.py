"""The program: tracing, gradients, repeated regions and symbolic shapes."""
