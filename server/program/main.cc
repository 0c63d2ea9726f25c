#include "server/program/program.h"

int main(int argc, char** argv) { return vecreduce::RunProgram(argc, argv); }
