"""Helpers around private parts of torch and DeepSpeed, and around the differences between their releases.

DeepSpeed's attributes on a parameter, such as `ds_status`, are used directly throughout the package.
"""
