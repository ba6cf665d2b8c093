"""The config of DeepStream's nvinfer. The rules come from the source of gst-nvinfer and nvdsinfer."""
