from tensorlift.errors import TensorliftError as TensorliftError
