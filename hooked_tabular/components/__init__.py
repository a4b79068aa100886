"""The parts that every model is built from. None of them knows a model family."""
