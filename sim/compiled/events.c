/* The clock and its timers, as in `core/events.py`. */

/* Priorities among simultaneous timers, lowest first. A step's end has minus its engine's number.
 */
enum { URGENT, NORMAL, WAKING };

#define TIMERS_PER_PRIORITY ((Int)1 << 40) /* more than any run sets */
#define TIMERS_PER_SIGNAL_CHECK (1 << 20) /* about a twentieth of a second */

static inline bool timer_is_before(Timer a, Timer b) {
    return (a.at_ps < b.at_ps) | ((a.at_ps == b.at_ps) & (a.rank < b.rank));
}

/* Sets a timer, and returns its rank, by which to know it. */
static Int start_timer(Sim *sim, Time delay_ps, Int priority, Callback *callback, void *argument) {
    Time at_ps = sim->now + delay_ps;
    Int rank = priority * TIMERS_PER_PRIORITY + ++sim->num_timers;
    HEAP_PUSH(sim, sim->timers, ((Timer){at_ps, rank, callback, argument}), timer_is_before);
    return rank;
}

static inline void call_later(Sim *sim, double delay_s, Callback *callback, void *argument) {
    start_timer(sim, to_time(rint(delay_s * PS_PER_S)), NORMAL, callback, argument);
}

static void run_timers(Sim *sim) {
    for (Int done = 1; sim->timers.count && !sim->has_stopped; done++) {
        const Timer *timer = sim->timers.items;
        Callback *callback = timer->callback;
        void *argument = timer->argument;
        sim->timer = timer->rank;
        sim->now = timer->at_ps;
        sim->now_ps = to_double(timer->at_ps);
        HEAP_DROP_FIRST(sim->timers, timer_is_before);
        callback(sim, argument);
        if (done % TIMERS_PER_SIGNAL_CHECK == 0) check_signals(sim);
    }
}
