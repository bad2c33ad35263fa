/* The sequences that are decoding, and their running sums, as in `engine/decode_batch.py`. */

static inline bool event_is_before(BatchEvent a, BatchEvent b) {
    return (a.clock < b.clock) | ((a.clock == b.clock) & (a.request_id < b.request_id));
}

static inline void add_to_sums(Sums *sums, Int block_length, Int offset, Int count) {
    Int phase = modulo(-offset, block_length);
    sums->due[phase] += count;
    sums->due[phase + block_length] += count;
    sums->count += count;
    sums->offsets += count * offset;
}

/* The blocks that a group allocates in its next `steps`. */
static inline Int new_blocks(const Sums *sums, Int block_length, Int clock, Int steps) {
    const Int *due = sums->due + clock % block_length;
    if (steps == 1) return *due;
    Int blocks = steps / block_length * sums->count;
    for (Int step = steps % block_length; step > 0; step--) blocks += *due++;
    return blocks;
}

/* The KV blocks that the batch allocates in its next `steps`. */
static inline Int growth_bytes(const Replica *engine, Int steps) {
    const KVCacheSettings *cache = &engine->pool->kv_cache;
    const DecodeBatch *batch = &engine->decoding;
    if (cache->reserves_output) return 0;
    Int length = cache->block_length;
    Int size_bytes = new_blocks(&batch->all, length, batch->clock, steps) * cache->full_block_bytes;
    for (Int window = 0; window < cache->window_knots.count; window++) {
        const Sums *below = &batch->below_knot[cache->window_knots.at[window]];
        size_bytes +=
            new_blocks(below, length, batch->clock, steps) * cache->window_block_bytes.at[window];
    }
    return size_bytes;
}

/* Adds a sequence to all the running sums, or with a sign of -1 takes it out. */
static void tally(Sim *sim, Replica *engine, const Sequence *sequence, Int sign) {
    const Pool *pool = engine->pool;
    DecodeBatch *batch = &engine->decoding;
    Int block_length = pool->kv_cache.block_length;
    add_to_sums(&batch->all, block_length, sequence->clock_offset, sign);
    for (Int knot = sequence->knots_passed; knot < pool->kv_cache.knots.count; knot++)
        add_to_sums(&batch->below_knot[knot], block_length, sequence->clock_offset, sign);
    for (Int depth = 0; pool->prefixes.is_on && depth < sequence->prefix_blocks.count; depth++) {
        Int block = sequence->prefix_blocks.at[depth];
        if (count_user(sim, &batch->readers, block, sign)) /* another sequence reads it too */
            batch->reread_tokens += sign * pool->prefixes.block_tokens.at[block];
    }
}

static inline void add_event(Sim *sim, DecodeBatch *batch, const Sequence *sequence, Int length) {
    BatchEvent event = {length - sequence->clock_offset, sequence->request_id};
    HEAP_PUSH(sim, batch->events, event, event_is_before);
}

static void start_decoding(Sim *sim, Replica *engine, Sequence *sequence) {
    DecodeBatch *batch = &engine->decoding;
    Ints knots = engine->pool->kv_cache.knots;
    queue_append(&batch->sequences, sequence);
    sim->decoding[sequence->request_id] = sequence;
    sequence->clock_offset = sequence->length - batch->clock;
    add_event(sim, batch, sequence, sequence->final_length);
    sequence->knots_passed = 0;
    for (Int knot = 0; knot < knots.count; knot++) {
        if (knots.at[knot] <= sequence->length)
            sequence->knots_passed++;
        else if (knots.at[knot] < sequence->final_length)
            add_event(sim, batch, sequence, knots.at[knot]);
    }
    tally(sim, engine, sequence, 1);
}

/* Also brings the sequence's length and its computed tokens up to date. */
static void stop_decoding(Sim *sim, Replica *engine, Sequence *sequence) {
    dequeue(sequence);
    sim->decoding[sequence->request_id] = NULL;
    tally(sim, engine, sequence, -1);
    Int steps = sequence->clock_offset + engine->decoding.clock - sequence->length;
    sequence->length += steps;
    sequence->num_computed_tokens += (Int)rint(steps * engine->pool->scheduler.tokens_per_step);
}

/* Applies this many decode steps, and moves the sequences that end to `finished`. */
static void advance(Sim *sim, Replica *engine, Int steps) {
    const KVCacheSettings *cache = &engine->pool->kv_cache;
    DecodeBatch *batch = &engine->decoding;
    batch->clock += steps;
    while (batch->events.count && batch->events.items[0].clock <= batch->clock) {
        Sequence *sequence = sim->decoding[batch->events.items[0].request_id];
        HEAP_DROP_FIRST(batch->events, event_is_before);
        if (!sequence) continue; /* it was preempted */
        Int length = sequence->clock_offset + batch->clock;
        if (length == sequence->final_length) {
            stop_decoding(sim, engine, sequence);
            queue_append(&engine->finished, sequence);
            continue;
        }
        Int knot = sequence->knots_passed;
        for (; knot < cache->knots.count && cache->knots.at[knot] <= length; knot++)
            add_to_sums(&batch->below_knot[knot], cache->block_length, sequence->clock_offset, -1);
        sequence->knots_passed = knot;
    }
}

/* How many steps, up to `most`, can run before a sequence has an event or the KV cache is full. */
static inline Int steps_unchanged(const Replica *engine, Int most) {
    const KVCacheSettings *cache = &engine->pool->kv_cache;
    const DecodeBatch *batch = &engine->decoding;
    most = min(most, batch->events.items[0].clock - batch->clock);
    Int most_blocks = (most / cache->block_length + 1) * batch->all.count;
    Int room_bytes = engine->free_bytes;
    if (most_blocks * cache->block_bytes <= room_bytes || growth_bytes(engine, most) <= room_bytes)
        return most;
    Int fitting = 1; /* the caller has made room for the first */
    while (most - fitting > 1) {
        Int middle = (fitting + most) / 2;
        *(growth_bytes(engine, middle) <= room_bytes ? &fitting : &most) = middle;
    }
    return fitting;
}
