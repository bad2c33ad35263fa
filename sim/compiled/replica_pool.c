/* A pool's engines and its routers, as in `serving/replica_pool.py` and `serving/routers.py`. */

/* Ties go to the lowest index. */
static inline Int least_loaded(const Router *router) {
    Int best = 0, least = router->loads[0];
    for (Int index = 1; index < router->choices && least; index++)
        if (router->loads[index] < least) least = router->loads[best = index];
    return best;
}

/* The choice with the longest matching prefix, among those that are not too busy. */
static Int prefix_aware(Sim *sim, Router *router, Ints blocks, Int *candidates) {
    const RouterSettings *settings = router->settings;
    Int all_load = 0, count = 0;
    for (Int index = 0; index < router->choices; index++) all_load += router->loads[index];
    double max_load =
        settings->max_imbalance * all_load / router->choices + settings->slack_requests;
    for (Int index = 0; index < router->choices; index++)
        if (router->loads[index] <= max_load) candidates[count++] = index;
    for (Int depth = 0; depth < blocks.count; depth++) {
        Int holders = 0;
        for (Int place = 0; place < count; place++)
            if (find_block(&router->sent[candidates[place]], blocks.at[depth]))
                candidates[holders++] = candidates[place];
        if (!holders) break;
        count = holders;
    }
    Int best = candidates[0];
    for (Int place = 1; place < count; place++)
        if (router->loads[candidates[place]] < router->loads[best]) best = candidates[place];
    BlockStore *sent = &router->sent[best];
    for (Int depth = blocks.count - 1; depth >= 0; depth--)
        put_block(sim, sent, blocks.at[depth], sim->requests.block_tokens.at[blocks.at[depth]]);
    evict_to(sent, settings->cache_tokens, false);
    return best;
}

/* Makes a choice, and adds the sequence to its load. */
static inline Int choose(Sim *sim, Pool *pool, Router *router, const Sequence *sequence) {
    Int index = router->settings->is_prefix_aware
                    ? prefix_aware(sim, router, sequence->prefix_blocks, pool->candidates)
                : router->settings->is_round_robin ? router->turns++ % router->choices
                                                   : least_loaded(router);
    router->loads[index]++;
    return index;
}

/* Submits a sequence to a replica, and within that to one of its virtual engines. */
static void route(Sim *sim, Pool *pool, Sequence *sequence) {
    Int replica = choose(sim, pool, &pool->router, sequence);
    Int stage = choose(sim, pool, &pool->engine_routers[replica], sequence);
    submit(sim, &pool->engines[replica * pool->stages + stage], sequence);
}

/* Takes one request off an engine's load, and off its replica's. */
static void unload(const Replica *engine) {
    Pool *pool = engine->pool;
    Int replica = engine->index / pool->stages;
    pool->router.loads[replica]--;
    pool->engine_routers[replica].loads[engine->index % pool->stages]--;
}

static Router new_router(Sim *sim, const RouterSettings *settings, Int choices) {
    BlockStore *sent = settings->is_prefix_aware ? NEW(sim, BlockStore, choices) : NULL;
    return (Router){settings, choices, 0, NEW(sim, Int, choices), sent};
}

/* Joins an engine to its replica's offload tier. */
static void connect_tier(Sim *sim, Replica *engine, TierCache *tier) {
    const TierSettings *settings = &engine->pool->tier;
    const double *bytes_per_s = settings->links_bytes_per_s.at;
    engine->tier = tier;
    engine->tier_port_in.bytes_per_s = engine->tier_port_out.bytes_per_s = bytes_per_s[0];
    tier->out.bytes_per_s = tier->in.bytes_per_s = bytes_per_s[1];
    tier->memory.bytes_per_s = bytes_per_s[2];
    engine->reading = (Path){.links = {&engine->tier_port_in, &tier->out, &tier->memory},
                             .source = sim->num_engines,
                             .target = engine->number,
                             .on_arrival = deliver};
    engine->writing = (Path){.links = {&engine->tier_port_out, &tier->in, &tier->memory},
                             .source = engine->number,
                             .target = sim->num_engines,
                             .on_arrival = store_in_tier};
    engine->reading.num_links = engine->writing.num_links = 3;
    engine->reading.latency_s = engine->writing.latency_s = settings->latency_s;
}

static void build_pool(Sim *sim, Pool *pool, Int first_number) {
    const KVCacheSettings *cache = &pool->kv_cache;
    pool->budgets = NEW(sim, Int, pool->costs.ranks);
    pool->rank_tokens = NEW(sim, Int, pool->costs.ranks);
    pool->rank_attention_ps = NEW(sim, Int, pool->costs.ranks);
    pool->candidates = NEW(sim, Int, max(pool->replicas, pool->stages));
    pool->router = new_router(sim, &pool->router_settings, pool->replicas);
    pool->engine_routers = NEW(sim, Router, pool->replicas);
    for (Int replica = 0; replica < pool->replicas; replica++)
        pool->engine_routers[replica] =
            new_router(sim, &pool->engine_router_settings, pool->stages);
    TierCache *tiers = pool->tier.has_cache ? NEW(sim, TierCache, pool->replicas) : NULL;
    pool->engines = NEW(sim, Replica, pool->replicas * pool->stages);
    for (Int index = 0; index < pool->replicas * pool->stages; index++) {
        Replica *engine = &pool->engines[index];
        engine->pool = pool;
        engine->index = index;
        engine->number = first_number + index;
        engine->free_bytes = cache->size_bytes;
        engine->free_slots = cache->slots;
        engine->port.bytes_per_s = pool->port.bytes_per_s;
        if (tiers) connect_tier(sim, engine, &tiers[index / pool->stages]);
        engine->decoding.all.due = NEW(sim, Int, 2 * cache->block_length);
        engine->decoding.below_knot = NEW(sim, Sums, cache->knots.count);
        for (Int knot = 0; knot < cache->knots.count; knot++)
            engine->decoding.below_knot[knot].due = NEW(sim, Int, 2 * cache->block_length);
    }
}
