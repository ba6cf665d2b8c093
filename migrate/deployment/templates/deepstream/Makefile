# Run make where DeepStream is: its structures change between releases.
DEEPSTREAM ?= /opt/nvidia/deepstream/deepstream
CUDA ?= /usr/local/cuda
CXXFLAGS ?= -O2 -Wall

libboxes.so: boxes.cpp
	$(CXX) -std=c++14 -shared -fPIC -isystem "$(DEEPSTREAM)/sources/includes" -isystem "$(CUDA)/include" $(CPPFLAGS) $(CXXFLAGS) $< -o $@
