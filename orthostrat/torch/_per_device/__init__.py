"""For torch's habit of giving each device a backend, as in "cpu:orthostrat,cuda:nccl".

The classes here pass their calls to an ordinary process group of ours.
"""
