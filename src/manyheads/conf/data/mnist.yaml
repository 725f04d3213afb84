_target_: manyheads.data.mnist
root: null  # a folder of the four IDX files; by default they are downloaded once into the user's cache
