// At each tick of the process's CPU time, notes whether the thread that is running holds Python's GIL.
#include <atomic>
#include <csignal>
#include <sys/time.h>

extern "C" int PyGILState_Check();
static std::atomic<long> ticks, held;

extern "C" void start_sampling() {
    struct sigaction action = {};
    action.sa_handler = [](int) { ++ticks, held += PyGILState_Check(); };
    action.sa_flags = SA_RESTART;
    sigaction(SIGPROF, &action, nullptr);
    ticks = held = 0;
    itimerval often = {{0, 1000}, {0, 1000}};
    setitimer(ITIMER_PROF, &often, nullptr);
}

extern "C" void stop_sampling(long* counts) {
    itimerval never = {};
    setitimer(ITIMER_PROF, &never, nullptr);
    counts[0] = held, counts[1] = ticks;
}
