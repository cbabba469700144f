"""The margin softmax operator.

Only the forward pass over the classes and the weight gradient cost O(BC), and each backend implements those two. All
other work uses a few statistics for each sample: see per_sample.py and loss.py. function.py connects both to autograd.
"""
