cmake_minimum_required(VERSION 3.16)
project(passes CXX)

# opforge supplies MindSpore's include folders, definitions and libraries.
add_library(passes SHARED plugin.cc)
