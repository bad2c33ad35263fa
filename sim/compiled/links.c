/* Transfers that share links evenly, as in `core/links.py`.
 *
 * Every path here crosses two links: the port of a prefill engine, and that of a decode engine. A
 * path without transfers has no state, so it is kept for use between any other two engines.
 */

static void end_next_transfer(Sim *, void *);

static inline bool transfer_is_before(Transfer a, Transfer b) {
    return a.end_bytes < b.end_bytes || (a.end_bytes == b.end_bytes && a.order < b.order);
}

static void update_counter(Sim *sim, Path *path) {
    path->counter_bytes += path->bytes_per_ps * to_double(sim->now - path->counted_until_ps);
    path->counted_until_ps = sim->now;
}

/* Sets a timer for the end of the next transfer, at the present share of the links. */
static void update_rate(Sim *sim, Path *path) {
    update_counter(sim, path);
    const Link *out = &path->source->port, *in = &path->target->port;
    double bytes_per_s =
        fmin(out->bytes_per_s / out->num_transfers, in->bytes_per_s / in->num_transfers);
    path->bytes_per_ps = bytes_per_s / PS_PER_S;
    double left_bytes = fmax(path->in_flight.items[0].end_bytes - path->counter_bytes, 0);
    Time delay_ps = to_time(ceil(left_bytes / path->bytes_per_ps));
    path->timer = start_timer(sim, delay_ps, NORMAL, end_next_transfer, path);
}

/* Adds a transfer to a path's links, or takes one off, and gives their paths new rates. */
static void share_links(Sim *sim, Path *path, Int change) {
    Link *links[] = {&path->source->port, &path->target->port};
    links[0]->num_transfers += change;
    links[1]->num_transfers += change;
    if (path->in_flight.count) update_rate(sim, path);
    for (int end = 0; end < 2; end++) {
        Link *link = links[end];
        for (Int place = 0; place < link->paths.count; place++) {
            if (link->paths.items[place] != path) {
                update_rate(sim, link->paths.items[place]);
            } else if (!path->in_flight.count) {
                REMOVE(link->paths, place);
                place--;
            }
        }
    }
}

static Path *path_between(Sim *sim, Replica *source, Replica *target) {
    for (Int place = 0; place < source->port.paths.count; place++)
        if (source->port.paths.items[place]->target == target)
            return source->port.paths.items[place];
    Path *path =
        sim->idle_paths.count ? sim->idle_paths.items[--sim->idle_paths.count] : NEW(sim, Path, 1);
    path->source = source;
    path->target = target;
    path->counter_bytes = path->bytes_per_ps = 0;
    APPEND(sim, source->port.paths, path);
    APPEND(sim, target->port.paths, path);
    return path;
}

/* Starts to move a sequence's KV cache. `end_transfer` gets it one latency after its last byte. */
static void send_cache(Sim *sim, Sequence *sequence, double size_bytes) {
    Path *path = path_between(sim, sequence->remote_kv->engine, sequence->engine);
    update_counter(sim, path);
    Transfer transfer = {path->counter_bytes + size_bytes, size_bytes, sim->now_ps, path->order++,
                         sequence};
    HEAP_PUSH(sim, path->in_flight, transfer, transfer_is_before);
    share_links(sim, path, 1);
}

static void end_next_transfer(Sim *sim, void *argument) {
    Path *path = argument;
    if (sim->timer != path->timer) return; /* the rate has changed since this timer was set */
    Transfer transfer = path->in_flight.items[0];
    HEAP_DROP_FIRST(path->in_flight, transfer_is_before);
    share_links(sim, path, -1);
    if (!path->in_flight.count) APPEND(sim, sim->idle_paths, path);
    if (sim->record && transfer.size_bytes) {
        TransferRow row = {path->source->number, path->target->number, transfer.start_ps,
                           sim->now_ps, transfer.size_bytes};
        APPEND(sim, sim->transfers, row);
    }
    call_later(sim, path->target->pool->port.latency_s, end_transfer, transfer.sequence);
}
