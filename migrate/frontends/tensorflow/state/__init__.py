"""Turn the variables that a model assigns into inputs and outputs."""
