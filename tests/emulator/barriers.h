// What the emulator's other parts need of mbarriers and of the cluster's barrier.
#pragma once

#include <cstdint>
#include <string>

namespace longleaf::emulator {

struct Cluster;

// Fails on a card that has no sm_90a instructions.
void RequireHopper();

// Its address in the running block, and its contents in any.
void CheckMbarrier(const uint64_t* barrier);
void CheckInitialised(uint64_t* barrier);

void CompleteBytes(Cluster& cluster, uint64_t* barrier, int bytes);
std::string DescribeMbarrier(const void* barrier);

// Lets the running cluster's threads go on, if all that live have joined it.
void ReleaseCluster();

}  // namespace longleaf::emulator
