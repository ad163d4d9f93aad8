"""From folders of pictures, or from DataLoaders, to labelled images in memory."""
