/* Continuous batching, as in `engine/scheduler.py`, which explains it. Read from `schedule` up. */

enum { NOT_BLOCKED, BY_TOKEN_BUDGET, BY_SEQUENCE_SLOTS, BY_KV_CACHE };

/* ---- Moving sequences between the queues ---- */

/* Frees a sequence's slot and room, after this step has taken `promised_bytes`. */
static void free_sequence(Sim *sim, Replica *engine, Sequence *sequence, bool is_finished,
                          Int promised_bytes) {
    if (engine->prefilling.count && engine->evictable.size)
        promised_bytes -= unwritten_bytes(engine); /* unwritten blocks have evicted nothing yet */
    free_kv(sim, engine, sequence, is_finished, promised_bytes);
    engine->free_slots++;
    if (engine->pool->scheduler.projects_peak) {
        tally_forecast(sim, &engine->projection, &sequence->forecast, -1);
        engine->projection.refused = NULL;
    }
    if (is_finished) discard_sequence(sim, dequeue(sequence));
}

/* They go in the order of their admission, in which they nearly are already. */
static void free_finished(Sim *sim, Replica *engine, Int promised_bytes) {
    Queue sorted = {0};
    while (engine->finished.count) {
        Sequence *sequence = dequeue(engine->finished.first), *previous = sorted.last;
        while (previous && previous->admission_order > sequence->admission_order)
            previous = previous->previous;
        queue_insert(&sorted, previous, sequence);
    }
    while (sorted.count) free_sequence(sim, engine, sorted.first, true, promised_bytes);
}

/* Records a sequence's first token, or its first since it was preempted. */
static void record_token(Sim *sim, const Sequence *sequence) {
    if (sequence->was_preempted) {
        Stall stall = {sequence->request_id, (Int)(sim->now - sequence->preempted_ps)};
        APPEND(sim, sim->stalls, stall);
    } else {
        sim->metrics.first_token_ps.at[sequence->request_id] = sim->now_ps;
    }
}

/* Lets an admitted sequence run, once its transfer has arrived. */
static void resume(Sim *sim, Replica *engine, Sequence *sequence) {
    engine->num_fetching--;
    if (engine->pool->scheduler.projects_peak) shift_forecast(sim, engine, sequence);
    if (sequence->num_computed_tokens >= sequence->num_prefill_tokens) {
        record_token(sim, sequence);
        start_decoding(sim, engine, sequence);
        return;
    }
    queue_append(&engine->prefilling, sequence);
    if (!sequence->was_preempted)
        sim->metrics.fetching_ps.at[sequence->request_id] +=
            to_double(sim->now - sequence->fetch_start_ps);
}

/* The step that ends a prompt also gives a token, which may be the sequence's last. */
static void end_prefill(Sim *sim, Replica *engine, Sequence *sequence) {
    dequeue(sequence);
    if (engine->tier && sequence->prefix_blocks.count) write_through(sim, engine, sequence);
    if (sequence->length == sequence->final_length) {
        record_token(sim, sequence);
        queue_append(&engine->finished, sequence);
    } else if (engine->pool->hands_over) {
        sim->metrics.prefilled_ps.at[sequence->request_id] = sim->now_ps;
        hand_over(sim, engine, sequence);
    } else {
        record_token(sim, sequence);
        start_decoding(sim, engine, sequence);
    }
}

/* ---- Preemption ---- */

static inline void schedule_decodes(Replica *engine) {
    engine->num_decodes = engine->decoding.all.count;
    engine->growth_bytes = growth_bytes(engine, 1);
}

/* Marks a decoding sequence to be recomputed. */
static void preempt_decoding(Sim *sim, Replica *engine, Sequence *sequence) {
    const SchedulerSettings *settings = &engine->pool->scheduler;
    Int start_length = sequence->length;
    stop_decoding(sim, engine, sequence);
    /* A block is cached only once the engine has seen all its tokens, and it may be one behind. */
    sequence->num_computed_tokens -= settings->lookahead_steps && sequence->length > start_length;
    free_sequence(sim, engine, sequence, false, engine->growth_bytes);
    sequence->was_preempted = true;
    sequence->preempted_ps = sim->now;
    sequence->length++; /* the prefill that recomputes it also gives its next token */
    double unit = settings->tokens_per_step;
    Int output_tokens = (Int)rint((sequence->length - sequence->prompt_length) * unit);
    Int tokens = (Int)rint(sequence->prompt_length * unit) + output_tokens;
    sequence->num_prefill_tokens = min(tokens, settings->context);
}

/* Frees the last admitted sequence, and puts it first in line unless it has just finished. */
static void preempt_newest(Sim *sim, Replica *engine) {
    Sequence *victim = engine->prefilling.last;
    if (!victim) victim = engine->decoding.sequences.last;
    FOR_EACH(sequence, engine->finished)
        if (sequence->admission_order > victim->admission_order) victim = sequence;
    if (victim->queue == &engine->finished) {
        free_sequence(sim, engine, victim, true, engine->growth_bytes);
        return;
    }
    if (victim->queue == &engine->prefilling) {
        engine->num_chunks -= victim->has_chunk;
        victim->has_chunk = false;
        free_sequence(sim, engine, victim, false, engine->growth_bytes);
        dequeue(victim);
    } else {
        preempt_decoding(sim, engine, victim);
    }
    sim->preemptions++;
    victim->num_computed_tokens = 0;
    queue_insert(&engine->waiting, NULL, victim);
}

static void preempt_until_batch_fits(Sim *sim, Replica *engine) {
    while ((engine->decoding.sequences.count || engine->num_chunks)
           && engine->growth_bytes > engine->free_bytes + unwritten_bytes(engine)) {
        preempt_newest(sim, engine);
        schedule_decodes(engine);
    }
}

/* ---- Choosing a batch ---- */

/* Gives each data-parallel rank the tokens that it has for prompts, after its decodes. */
static void reset_budgets(const Replica *engine) {
    const Pool *pool = engine->pool;
    Int ranks = pool->costs.ranks;
    Int decode_tokens = ceil_div(engine->num_decodes, ranks) * pool->costs.decode_query_len;
    for (Int rank = 0; rank < ranks; rank++)
        pool->budgets[rank] = pool->scheduler.max_batched_tokens - decode_tokens;
}

/* The rank with the largest budget, or -1 if this prompt cannot use it. Without chunked prefill a
 * prompt must fit whole, but a rank's first one always does. */
static inline Int rank_for(const Replica *engine, const Sequence *sequence) {
    const Pool *pool = engine->pool;
    Int best = 0, left = pool->budgets[0];
    for (Int rank = 1; rank < pool->costs.ranks; rank++)
        if (pool->budgets[rank] > left) left = pool->budgets[best = rank];
    bool fits = pool->scheduler.is_chunked || engine->num_chunks < pool->costs.ranks
                || sequence->num_prefill_tokens <= left;
    return fits && left > 0 ? best : -1;
}

/* Puts as much of a prompt as fits on a rank. */
static inline void add_chunk(Replica *engine, Sequence *sequence, Int rank) {
    const Pool *pool = engine->pool;
    Int tokens = sequence->num_prefill_tokens - sequence->num_computed_tokens;
    if (pool->scheduler.is_chunked) tokens = min(tokens, pool->budgets[rank]);
    pool->budgets[rank] -= tokens;
    sequence->has_chunk = true;
    sequence->chunk_tokens = tokens;
    sequence->chunk_rank = rank;
    engine->num_chunks++;
}

/* Gives each prompt that is under way a chunk. Returns false if the budgets ran out. */
static bool schedule_prefilling(Replica *engine) {
    FOR_EACH(sequence, engine->prefilling) {
        Int rank = rank_for(engine, sequence);
        if (rank < 0) return false;
        add_chunk(engine, sequence, rank);
    }
    return true;
}

/* Gives a waiting sequence its room. One with a remote cache must leave a block for the first step
 * of each that is in transit, as `KVConnector.margin_bytes` explains. */
static bool admit(Sim *sim, Replica *engine, Sequence *sequence) {
    const Pool *pool = engine->pool;
    Int promised_bytes = engine->growth_bytes;
    if (sequence->remote_kv && engine->free_bytes != pool->kv_cache.size_bytes)
        promised_bytes += (engine->num_fetching + 1) * pool->kv_cache.block_bytes;
    return pool->scheduler.projects_peak ? allocate_projected(sim, engine, sequence, promised_bytes)
                                         : allocate_kv(sim, engine, sequence, promised_bytes);
}

/* Admits waiting sequences in order, until one does not fit. Returns what blocked it. */
static Int schedule_waiting(Sim *sim, Replica *engine) {
    const Pool *pool = engine->pool;
    for (Sequence *sequence; (sequence = engine->waiting.first);) {
        if (engine->free_slots < 1) return BY_SEQUENCE_SLOTS;
        Int rank = sequence->remote_kv ? 0 : rank_for(engine, sequence);
        if (rank < 0) return BY_TOKEN_BUDGET;
        if (!admit(sim, engine, sequence)) return BY_KV_CACHE;
        dequeue(sequence);
        if (sequence->is_new) {
            sequence->is_new = false;
            sim->metrics.admitted_ps.at[sequence->request_id] = sim->now_ps;
        }
        if (sequence->remote_kv) {
            Int size_bytes =
                kv_bytes(&pool->kv_cache, sequence->length) + pool->port.extra_state_bytes;
            engine->num_fetching++;
            Path *path = path_between(sim, sequence->remote_kv->engine, engine);
            send_bytes(sim, path, (double)(size_bytes * pool->port.gpus), sequence);
        } else if (sequence->tier_tokens) {
            engine->num_fetching++;
            sequence->fetch_start_ps = sim->now;
            send_bytes(sim, &engine->reading, sent_bytes(pool, sequence->tier_tokens), sequence);
            sequence->tier_tokens = 0;
        } else {
            queue_append(&engine->prefilling, sequence);
            add_chunk(engine, sequence, rank);
        }
    }
    return NOT_BLOCKED;
}

static void schedule_prompts(Sim *sim, Replica *engine) {
    reset_budgets(engine);
    engine->blocked = schedule_prefilling(engine) ? schedule_waiting(sim, engine) : BY_TOKEN_BUDGET;
}

/* Sets the decodes and the chunks. Returns whether the next step could repeat them. */
static bool choose_batch(Sim *sim, Replica *engine) {
    engine->blocked = NOT_BLOCKED;
    engine->num_decodes = engine->growth_bytes = 0;
    bool prefill_first = engine->pool->scheduler.prefill_first;
    if (prefill_first && (engine->waiting.count || engine->prefilling.count)) {
        schedule_prompts(sim, engine);
        if (engine->num_chunks) return false;
    }

    if (engine->decoding.sequences.count) schedule_decodes(engine);
    if (engine->growth_bytes > engine->free_bytes
        && (engine->num_decodes || engine->prefilling.count)) {
        /* Make room for the decodes, and then for the chunks of the prompts under way. */
        preempt_until_batch_fits(sim, engine);
        if (!prefill_first) {
            reset_budgets(engine);
            schedule_prefilling(engine);
            preempt_until_batch_fits(sim, engine);
        }
        engine->blocked = BY_KV_CACHE;
        return false;
    }

    if (!prefill_first && (engine->waiting.count || engine->prefilling.count))
        schedule_prompts(sim, engine);
    return !engine->num_chunks;
}

/* Chooses the next batch, and returns for how many steps it would be chosen again. */
static Int schedule(Sim *sim, Replica *engine) {
    Queue *arriving = &engine->arriving;
    while (arriving->count && arriving->first->ready_step <= engine->step)
        queue_append(&engine->waiting, dequeue(arriving->first));
    while (engine->arrived.count) resume(sim, engine, dequeue(engine->arrived.first));
    if (engine->finished.count && !engine->pool->scheduler.lookahead_steps)
        free_finished(sim, engine, 0);

    bool can_repeat = choose_batch(sim, engine);
    if (!(engine->num_decodes || engine->num_chunks)) {
        /* A step that preempted everybody still passes. */
        if (!(engine->finished.count || arriving->count)) return !can_repeat;
        /* No step is running, so the engine frees finished sequences and queues arrivals now. */
        free_finished(sim, engine, 0);
        FOR_EACH(sequence, *arriving) sequence->ready_step = 0;
        return schedule(sim, engine);
    }
    if (engine->finished.count) {
        free_finished(sim, engine, engine->growth_bytes);
        if (engine->waiting.count)
            return 1; /* the next step may admit it into the room just freed */
    }
    if (!can_repeat) return 1;
    if (arriving->count && !engine->waiting.count)
        return steps_unchanged(engine, arriving->first->ready_step - engine->step);
    return steps_unchanged(engine, UNLIMITED);
}

/* Applies the batch, which has run this many times. `finished` was empty, and gets those that end.
 */
static void update(Sim *sim, Replica *engine, Int steps) {
    engine->step += steps;
    if (engine->num_decodes) {
        engine->free_bytes -= steps == 1 ? engine->growth_bytes : growth_bytes(engine, steps);
        advance(sim, engine, steps);
    }
    for (Sequence *next = engine->prefilling.first; engine->num_chunks; engine->num_chunks--) {
        Sequence *sequence = next;
        next = sequence->next;
        sequence->has_chunk = false;
        sequence->num_computed_tokens += sequence->chunk_tokens;
        if (sequence->num_computed_tokens == sequence->num_prefill_tokens)
            end_prefill(sim, engine, sequence);
    }
}
