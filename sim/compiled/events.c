/* The clock and its timers, as in `core/events.py`. */

/* Priorities among simultaneous timers, lowest first. A step's end has minus its engine's number. */
enum { URGENT, NORMAL, WAKING };

#define TIMERS_PER_PRIORITY ((Int)1 << 40) /* more than any run sets */
#define TIMERS_PER_SIGNAL_CHECK (1 << 20)  /* about a twentieth of a second */

static inline bool timer_is_before(const Timer *a, const Timer *b) {
    return (a->at_ps < b->at_ps) | ((a->at_ps == b->at_ps) & (a->rank < b->rank));
}

/* Sets a timer that has its callback and its argument. Returns its rank, by which to know it. */
static inline Int start_timer(Sim *sim, Time delay_ps, Int priority, Timer timer) {
    timer.at_ps = sim->now + delay_ps;
    timer.rank = priority * TIMERS_PER_PRIORITY + ++sim->num_timers;
    HEAP_PUSH(sim, sim->timers, timer, timer_is_before);
    return timer.rank;
}

static inline void call_later(Sim *sim, double delay_s, Timer timer) {
    start_timer(sim, to_time(rint(delay_s * PS_PER_S)), NORMAL, timer);
}

static void run_timers(Sim *sim) {
    for (Int done = 1; sim->timers.count && !sim->has_stopped; done++) {
        Timer timer = sim->timers.items[0];
        HEAP_DROP_FIRST(sim->timers, timer_is_before);
        sim->now = timer.at_ps;
        sim->now_ps = to_double(sim->now);
        timer.callback(sim, &timer);
        if (done % TIMERS_PER_SIGNAL_CHECK == 0) check_signals(sim);
    }
}
