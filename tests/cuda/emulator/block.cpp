#include "block.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <vector>

#include <boost/context/fiber.hpp>

namespace emulator {
namespace {

using boost::context::fiber;

constexpr size_t stack_bytes = 65536 + 1088;  // not a multiple of the page size, to avoid cache set conflicts

enum class YieldReason { Instruction, Barrier, End };

constexpr size_t copy_bytes = 16;
constexpr std::byte shared_poison_byte{0xFF};

struct AsyncCopy {
    std::byte* destination;
    const void* source;
    int group;
};

struct Thread {
    std::vector<AsyncCopy> copies;
    int committed_group_count = 0;
    fiber context;
    YieldReason yield_reason = YieldReason::End;
    WarpInstruction instruction = nullptr;
    bool has_awaited_inputs = false;
};

/// The state of the running block. The fibers are reused for every block and never unwound.
struct Block {
    std::array<Thread, 1024> threads;
    fiber scheduler;
    const std::function<void()>* kernel = nullptr;
    std::array<Operands, lane_count> operands{};
    alignas(16) std::array<std::byte, size_t{48} << 10> shared{};
    size_t shared_size = 0;
};

Block& block = *new Block;

void yield_to_scheduler(YieldReason yield_reason) {
    block.threads[current_thread.x].yield_reason = yield_reason;
    block.scheduler = std::move(block.scheduler).resume();
}

[[noreturn]] fiber run_fiber_loop(fiber&& scheduler) {
    block.scheduler = std::move(scheduler);
    while (true) {
        block.threads[current_thread.x].has_awaited_inputs = false;
        (*block.kernel)();
        if (!block.threads[current_thread.x].has_awaited_inputs)
            report_violation("a thread ended without calling await_inputs");
        if (!block.threads[current_thread.x].copies.empty())
            report_violation("a thread ended without awaiting its copies");
        yield_to_scheduler(YieldReason::End);
    }
}

/// Runs `warp` until it reaches a barrier or ends.
YieldReason run_warp(int warp, bool in_reverse) {
    const Thread& first = block.threads[warp * lane_count];
    while (true) {
        for (int i = 0; i < lane_count; ++i) {
            current_thread.x = warp * lane_count + (in_reverse ? lane_count - 1 - i : i);
            fiber& context = block.threads[current_thread.x].context;
            if (!context)
                context = fiber(std::allocator_arg, boost::context::fixedsize_stack(stack_bytes), run_fiber_loop);
            context = std::move(context).resume();
        }
        const auto matches_first = [&](const Thread& lane) {
            return lane.yield_reason == first.yield_reason && lane.instruction == first.instruction;
        };
        if (!std::all_of(&first, &first + lane_count, matches_first))
            report_violation("the lanes of a warp diverge at a warp instruction or barrier");
        if (first.yield_reason != YieldReason::Instruction) return first.yield_reason;
        first.instruction(block.operands);
    }
}

}  // namespace

Index current_thread;
Index current_block;

void report_violation(std::string_view message) {
    std::cerr << "CUDA emulator: " << message << '\n';
    std::abort();
}

void run_block(unsigned index, int thread_count, bool in_reverse, const std::function<void()>& kernel) {
    current_block.x = index;
    block.kernel = &kernel;
    block.shared_size = 0;
    const int warp_count = thread_count / lane_count;
    for (int ended_count = 0; ended_count == 0;) {
        for (int i = 0; i < warp_count; ++i)
            ended_count += run_warp(in_reverse ? warp_count - 1 - i : i, in_reverse) == YieldReason::End ? 1 : 0;
        if (ended_count != 0 && ended_count != warp_count)
            report_violation("some warps wait at a barrier that others never reach");
    }
}

Operands execute_in_warp(WarpInstruction instruction, const Operands& operands) {
    block.threads[current_thread.x].instruction = instruction;
    block.operands[current_thread.x % lane_count] = operands;
    yield_to_scheduler(YieldReason::Instruction);
    return block.operands[current_thread.x % lane_count];
}

void wait_at_barrier() {
    yield_to_scheduler(YieldReason::Barrier);
}

void mark_inputs_awaited() {
    block.threads[current_thread.x].has_awaited_inputs = true;
}

std::byte* get_shared_memory(size_t size) {
    if (block.shared_size == 0 && size <= block.shared.size()) {
        std::fill_n(block.shared.begin(), size, shared_poison_byte);
        block.shared_size = size;
    }
    if (size != block.shared_size) report_violation("a kernel's shared memory must be of one type, within 48 KB");
    return block.shared.data();
}

void start_copy(void* shared, const void* global) {
    auto* const destination = static_cast<std::byte*>(shared);
    const auto offset = static_cast<size_t>(destination - block.shared.data());
    if (offset >= block.shared_size || (offset | reinterpret_cast<uintptr_t>(global)) % copy_bytes != 0) {
        report_violation("an asynchronous copy is misaligned or outside shared memory");
    }
    Thread& thread = block.threads[current_thread.x];
    std::fill_n(destination, copy_bytes, shared_poison_byte);
    thread.copies.push_back({destination, global, thread.committed_group_count});
}

void commit_copies() {
    ++block.threads[current_thread.x].committed_group_count;
}

void await_copies(int pending_group_count) {
    Thread& thread = block.threads[current_thread.x];
    std::erase_if(thread.copies, [&](const AsyncCopy& copy) {
        const bool is_complete = copy.group < thread.committed_group_count - pending_group_count;
        if (is_complete) std::memcpy(copy.destination, copy.source, copy_bytes);
        return is_complete;
    });
}

}  // namespace emulator
