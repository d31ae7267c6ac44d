"""`zero3-ckpt run` puts this folder on PYTHONPATH, so that Python imports its sitecustomize at start-up."""
