"""Every private name of torch and DeepSpeed that the patch relies on, and every difference between releases."""
