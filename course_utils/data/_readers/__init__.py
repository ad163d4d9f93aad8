"""Reading CIFAR-10's files, and keeping a cached copy. No lesson is about this."""
