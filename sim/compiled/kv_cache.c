/* An engine's KV cache, as in `engine/kv_cache.py` and `engine/prefix_cache.py`. */

/* ---- The prefix cache ---- */

/* Whether sequences can have anything in common. */
static inline bool is_shared(const Pool *pool) {
    return pool->prefixes.is_on && pool->prefixes.block_tokens.count;
}

/* The id under which all that follows a sequence's prefix blocks is cached. */
static inline Int private_block(const PrefixSettings *prefixes, const Sequence *sequence) {
    return prefixes->block_tokens.count + sequence->request_id;
}

/* Takes an evictable block of this many tokens. Returns how many of them were cached. */
static Int reclaim(Replica *engine, Int block, Int tokens) {
    const PrefixSettings *prefixes = &engine->pool->prefixes;
    Int size_bytes = take_block(&engine->evictable, block);
    if (!size_bytes) return 0;
    if (!prefixes->is_divisible) return tokens;
    return size_bytes / prefixes->token_bytes / prefixes->page_tokens * prefixes->page_tokens;
}

/* The copies of recurrent state that go with a cached block. */
static Int saved_state_bytes(const PrefixSettings *prefixes, Int tokens, bool is_last) {
    return (Int)(fmax((double)tokens / prefixes->tokens_per_state, is_last)
                 * prefixes->state_bytes);
}

/* The room of an evictable block. */
static Int pool_bytes(const PrefixSettings *prefixes, Int tokens, bool is_last) {
    Int kv_bytes = tokens * prefixes->token_bytes;
    Int state_bytes = saved_state_bytes(prefixes, tokens, is_last);
    return prefixes->state_ratio ? max(kv_bytes, (Int)(state_bytes / prefixes->state_ratio))
                                 : kv_bytes + state_bytes;
}

/* Takes a reference to each of a sequence's blocks, and skips its longest cached prefix. */
static void acquire_prefix(Sim *sim, Replica *engine, Sequence *sequence) {
    const PrefixSettings *prefixes = &engine->pool->prefixes;
    Int hit_tokens = 0;
    bool is_unbroken = true; /* nothing after a miss is of use */
    for (Int depth = 0; depth < sequence->prefix_blocks.count; depth++) {
        Int block = sequence->prefix_blocks.at[depth], tokens = prefixes->block_tokens.at[block];
        bool is_in_use = count_user(sim, &engine->ref_counts, block, 1);
        Int found = is_in_use ? tokens : reclaim(engine, block, tokens);
        hit_tokens += is_unbroken * found;
        if (!is_unbroken || found >= tokens) continue;
        is_unbroken = engine->tier && find_block(&engine->tier->store, block);
        sequence->tier_tokens += is_unbroken * (tokens - found);
    }
    if (!sequence->is_new)
        hit_tokens += is_unbroken * reclaim(engine, private_block(prefixes, sequence), 0);
    if (sequence->remote_kv) return;
    /* The last token is always computed. */
    Int tokens = min(hit_tokens + sequence->tier_tokens, sequence->num_prefill_tokens - 1);
    sequence->num_computed_tokens = tokens - modulo(tokens, prefixes->page_tokens);
    if (sequence->is_new) {
        sim->metrics.cached_tokens.at[sequence->request_id] =
            (int32_t)sequence->num_computed_tokens;
        sim->hit_tokens += hit_tokens;
        sim->tier_hit_tokens += sequence->tier_tokens;
    }
}

/* Keeps the tokens after a sequence's prefix blocks. Only a preempted one comes back for them. */
static void keep_private(Sim *sim, Replica *engine, const Sequence *sequence, bool is_finished,
                         Int tokens) {
    const PrefixSettings *prefixes = &engine->pool->prefixes;
    Int size_bytes = tokens * prefixes->token_bytes;
    if (is_finished || sequence->is_handed_over)
        put_spent_block(sim, &engine->evictable, size_bytes, prefixes->is_divisible);
    else
        put_block(sim, &engine->evictable, private_block(prefixes, sequence), size_bytes);
}

/* Drops a sequence's references, and keeps what it computed as evictable blocks. Returns the bytes
 * of its KV that other sequences still hold. */
static Int release_prefix(Sim *sim, Replica *engine, const Sequence *sequence, bool is_finished) {
    const PrefixSettings *prefixes = &engine->pool->prefixes;
    BlockStore *evictable = &engine->evictable;
    Int computed = sequence->num_computed_tokens / prefixes->page_tokens * prefixes->page_tokens;
    if (!prefixes->block_tokens.count) {
        keep_private(sim, engine, sequence, is_finished, computed);
        return 0;
    }
    Ints blocks = sequence->prefix_blocks, outputs = sim->requests.output_blocks;
    Int position = 0, shared_tokens = 0;
    for (Int depth = 0; depth < blocks.count; depth++)
        position += prefixes->block_tokens.at[blocks.at[depth]];
    if (computed > position) { /* the next turn of a conversation names the rest as a block */
        Int rest = is_finished && outputs.count ? outputs.at[sequence->request_id] : -1;
        if (rest < 0)
            keep_private(sim, engine, sequence, is_finished, computed - position);
        else if (!find_block(&engine->ref_counts, rest))
            put_block(sim, evictable, rest, (computed - position) * prefixes->token_bytes);
    }
    for (Int depth = blocks.count - 1; depth >= 0; depth--) {
        Int block = blocks.at[depth], tokens = prefixes->block_tokens.at[block];
        position -= tokens;
        Int beyond = computed - position;
        if (count_user(sim, &engine->ref_counts, block, -1))
            shared_tokens += tokens;
        else if (0 < tokens && tokens <= beyond)
            put_block(sim, evictable, block,
                      pool_bytes(prefixes, tokens, depth == blocks.count - 1));
        else if (0 < beyond && beyond < tokens && prefixes->is_divisible)
            put_block(sim, evictable, block, beyond * prefixes->token_bytes);
    }
    return shared_tokens * prefixes->shared_token_bytes;
}

/* What crosses a link for this many tokens, from all the GPUs. */
static inline double sent_bytes(const Pool *pool, Int tokens) {
    return (double)(tokens * pool->prefixes.token_bytes * pool->port.gpus);
}

/* Takes a copy of a sequence, and puts its blocks in its engine's tier. */
static void store_in_tier(Sim *sim, void *argument) {
    Sequence *copy = argument;
    const Pool *pool = copy->engine->pool;
    BlockStore *store = &copy->engine->tier->store;
    Ints blocks = copy->prefix_blocks;
    for (Int depth = blocks.count - 1; depth >= 0; depth--) {
        Int tokens = pool->prefixes.block_tokens.at[blocks.at[depth]];
        Int state_bytes = saved_state_bytes(&pool->prefixes, tokens, depth == blocks.count - 1);
        put_block(sim, store, blocks.at[depth],
                  (tokens * pool->prefixes.token_bytes + state_bytes) * pool->port.gpus);
    }
    evict_to(store, pool->tier.capacity_bytes, false);
    discard_sequence(sim, copy);
}

/* Sends the tier those of a computed prompt's blocks that it lacks. */
static void write_through(Sim *sim, Replica *engine, const Sequence *sequence) {
    Int tokens = 0;
    for (Int depth = 0; depth < sequence->prefix_blocks.count; depth++) {
        Int block = sequence->prefix_blocks.at[depth];
        if (!find_block(&engine->tier->store, block))
            tokens += engine->pool->prefixes.block_tokens.at[block];
    }
    Sequence *copy = unset_sequence(sim); /* the sequence itself may end before they arrive */
    *copy = *sequence;
    if (tokens)
        send_bytes(sim, &engine->writing, sent_bytes(engine->pool, tokens), copy);
    else
        store_in_tier(sim, copy);
}

/* ---- Room ---- */

/* The size of a sequence's KV at a length. */
static inline Int kv_bytes(const KVCacheSettings *cache, Int length) {
    Int size_bytes =
        cache->state_bytes + ceil_div(length, cache->block_length) * cache->full_block_bytes;
    for (Int window = 0; window < cache->window_knots.count; window++) {
        Int kept = min(length, cache->knots.at[cache->window_knots.at[window]]);
        size_bytes += ceil_div(kept, cache->block_length) * cache->window_block_bytes.at[window];
    }
    return size_bytes;
}

/* What a sequence is charged at a length if it shares nothing, with any room reserved for it. */
static inline Int held_bytes(const KVCacheSettings *cache, const Sequence *sequence, Int length) {
    if (cache->reserves_output) length = max(sequence->final_length + 1, cache->reserved_length);
    return kv_bytes(cache, length);
}

/* The free room that a waiting sequence would take. What others hold costs it nothing. */
static inline Int bytes_to_admit(const Replica *engine, const Sequence *sequence) {
    const PrefixSettings *prefixes = &engine->pool->prefixes;
    Int size_bytes = held_bytes(&engine->pool->kv_cache, sequence, sequence->length);
    for (Int depth = 0; prefixes->is_on && depth < sequence->prefix_blocks.count; depth++) {
        Int block = sequence->prefix_blocks.at[depth];
        if (find_block(&engine->ref_counts, block))
            size_bytes -= prefixes->shared_token_bytes * prefixes->block_tokens.at[block];
    }
    return size_bytes;
}

/* The room that prompts were charged for, but that no chunk so far has reached. */
static Int unwritten_bytes(const Replica *engine) {
    const KVCacheSettings *cache = &engine->pool->kv_cache;
    Int pages = 0;
    FOR_EACH(sequence, engine->prefilling) {
        Int reached = sequence->num_computed_tokens + sequence->has_chunk * sequence->chunk_tokens;
        pages += ceil_div(sequence->num_prefill_tokens, cache->page_tokens)
                 - ceil_div(reached, cache->page_tokens);
    }
    return pages * cache->page_bytes;
}

/* Gives a sequence its slot and its room, unless that would take any of `promised_bytes`. */
static bool allocate_kv(Sim *sim, Replica *engine, Sequence *sequence, Int promised_bytes) {
    const Pool *pool = engine->pool;
    Int size_bytes = bytes_to_admit(engine, sequence);
    Int room_bytes = engine->free_bytes - promised_bytes;
    if (size_bytes > room_bytes) return false;
    engine->free_bytes -= size_bytes;
    engine->free_slots--;
    sequence->admission_order = engine->admissions++;
    if (is_shared(pool) || !sequence->is_new) {
        evict_to(&engine->evictable, room_bytes, pool->prefixes.is_divisible);
        if (pool->prefixes.is_on) acquire_prefix(sim, engine, sequence);
    }
    return true;
}

/* Frees a sequence's room, after this step's decodes have taken `promised_bytes`. */
static void free_kv(Sim *sim, Replica *engine, const Sequence *sequence, bool is_finished,
                    Int promised_bytes) {
    const Pool *pool = engine->pool;
    if (is_shared(pool) || engine->evictable.size || !is_finished) {
        evict_to(&engine->evictable, engine->free_bytes - promised_bytes,
                 pool->prefixes.is_divisible);
        if (pool->prefixes.is_on)
            engine->free_bytes -= release_prefix(sim, engine, sequence, is_finished);
    }
    engine->free_bytes += held_bytes(&pool->kv_cache, sequence, sequence->length);
}
