/* The clients and the pools, as in `serving/cluster.py` and `serving/disaggregation.py`. */

/* ---- From a prefill engine to a decoder ---- */

/* A copy of a prefilled sequence queues at a decoder, which will pull its KV cache. */
static void queue_at_decoder(Sim *sim, void *argument) {
    Sequence *prefilled = argument, *moved = unset_sequence(sim);
    *moved = *prefilled;
    prefilled->is_handed_over = true;
    moved->num_computed_tokens = 0;
    moved->remote_kv = prefilled;
    route(sim, &sim->pools[0], moved);
}

/* A prefilled sequence gives up its slot at once, and its KV when that has been pulled. */
static void hand_over(Sim *sim, Replica *holder, Sequence *prefilled) {
    unload(holder);
    holder->free_slots++;
    call_later(sim, 0, queue_at_decoder, prefilled);
}

static void end_transfer(Sim *sim, void *argument) {
    Sequence *sequence = argument;
    Replica *holder = sequence->remote_kv->engine;
    free_kv(sim, holder, sequence->remote_kv, false, 0);
    if (holder->waiting.count) interrupt(sim, holder, 0, true);
    discard_sequence(sim, sequence->remote_kv);
    sequence->remote_kv = NULL;
    sequence->num_computed_tokens = sequence->num_prefill_tokens;
    deliver(sim, sequence);
}

/* ---- The clients ---- */

/* Passes over rejected requests. Returns whether one is left, which `sim->unsent` then is. */
static inline bool has_unsent(Sim *sim) {
    Flags rejected = sim->requests.rejected;
    while (sim->unsent < rejected.count && rejected.at[sim->unsent]) sim->unsent++;
    return sim->unsent < rejected.count;
}

static Sequence *new_sequence(Sim *sim, Int request) {
    const Requests *requests = &sim->requests;
    static const Sequence fresh = {.is_new = true};
    Sequence *sequence = unset_sequence(sim);
    *sequence = fresh;
    sequence->request_id = request;
    sequence->num_prefill_tokens = requests->input_tokens.at[request];
    sequence->prompt_length = sequence->length = requests->prompt_lengths.at[request];
    sequence->final_length = requests->final_lengths.at[request];
    if (requests->block_starts.count) {
        const Int *start = &requests->block_starts.at[request];
        sequence->prefix_blocks = (Ints){requests->blocks.at + start[0], start[1] - start[0]};
    }
    return sequence;
}

static void stop(Sim *sim, void *unused) { sim->has_stopped = true; }

/* Sends a request that is due, unless it must wait for its conversation. */
static void send_request(Sim *sim, Int request) {
    const Requests *requests = &sim->requests;
    Int before = request - requests->conversations; /* the turn, or the conversation, before it */
    if (requests->conversations && before >= 0 && sim->metrics.engines.at[before] < 0
        && !requests->rejected.at[before]) {
        sim->next_turns[before] = request;
        return;
    }
    if (requests->counts_streams) {
        double open = (double)(sim->num_sent - sim->num_finished);
        sim->metrics.streams.at[request] = open / sim->pools[0].replicas;
    }
    sim->metrics.queued_ps.at[request] = sim->now_ps;
    route(sim, &sim->pools[sim->num_pools - 1], new_sequence(sim, request));
    sim->num_sent++;
    Ints counts = requests->watch_counts;
    if (sim->num_watches == counts.count || sim->num_sent != counts.at[sim->num_watches]) return;
    sim->num_watches++;
    if (!sim->is_stopping && call_watch(sim)) {
        sim->is_stopping = true;
        call_later(sim, 0, stop, NULL);
    }
}

static void send_on_timer(Sim *sim, void *request) { send_request(sim, (intptr_t)request); }

static void send_later(Sim *sim, double delay_s, Int request) {
    call_later(sim, delay_s, send_on_timer, (void *)(intptr_t)request);
}

/* Sends an open loop's requests that are due, and sets a timer for the next one. */
static void send_arrivals(Sim *sim, void *unused) {
    while (has_unsent(sim)) {
        Time gap_ps = to_time(rint(sim->requests.arrival_s.at[sim->unsent] * PS_PER_S)) - sim->now;
        if (gap_ps > 0) {
            start_timer(sim, gap_ps, NORMAL, send_arrivals, NULL);
            return;
        }
        send_request(sim, sim->unsent++);
    }
}

/* Records that a request has ended, and sends whatever waited for it. */
static void finish(Sim *sim, Replica *engine, Sequence *sequence) {
    const Requests *requests = &sim->requests;
    Int request = sequence->request_id;
    unload(engine);
    sim->num_finished++;
    sim->metrics.engines.at[request] = engine->number;
    sim->metrics.finished_ps.at[request] = sim->now_ps;
    if (requests->conversations && sim->next_turns[request])
        send_later(sim, 0, sim->next_turns[request]);
    if (requests->concurrency && has_unsent(sim)) {
        /* The client's next request first passes the front end, and is never early. */
        Int following = sim->unsent++;
        double early_s = requests->arrival_s.at[following] - sim->now_ps / PS_PER_S;
        send_later(sim, fmax(requests->delay_s.at[following], early_s), following);
    }
}

/* Serves the requests to their end, or until the watcher stops the run. */
static void simulate(Sim *sim) {
    const Requests *requests = &sim->requests;
    sim->decoding = NEW(sim, Sequence *, requests->arrival_s.count);
    if (requests->conversations) sim->next_turns = NEW(sim, Int, requests->arrival_s.count);
    for (Int pool = 0; pool < sim->num_pools; pool++)
        sim->num_engines += sim->pools[pool].replicas * sim->pools[pool].stages;
    build_pool(sim, &sim->pools[0], 0);
    if (sim->num_pools == 2) {
        sim->pools[1].hands_over = true;
        /* To project the peak, one scheduler must see every sequence in the cache to its end. */
        sim->pools[1].scheduler.projects_peak = false;
        build_pool(sim, &sim->pools[1], sim->pools[0].replicas * sim->pools[0].stages);
    }
    for (Int client = 0; client < requests->concurrency && has_unsent(sim); client++) {
        Int request = sim->unsent++;
        if (requests->arrival_s.at[request])
            send_later(sim, requests->arrival_s.at[request], request);
        else
            send_request(sim, request);
    }
    if (!requests->concurrency) start_timer(sim, 0, URGENT, send_arrivals, NULL);
    run_timers(sim);
}
