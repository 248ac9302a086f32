//! Best-fit bookkeeping in offsets. Knows neither CUDA nor memory.

use std::collections::BTreeSet;

/// Names a range of a slab, free or in use.
pub(super) type NodeId = usize;

/// A range that the heap has handed out.
pub(super) struct Allocation<S> {
    /// What [`Heap::release`] takes.
    pub node: NodeId,
    pub slab: S,
    pub offset: usize,
    pub size: usize,
}

/// Which end of a free range a block is cut from.
#[derive(Clone, Copy)]
pub(super) enum End {
    Low,
    High,
}

struct Node<S> {
    /// `None` in a vacant node, which must not keep a slab alive.
    slab: Option<S>,
    offset: usize,
    size: usize,
    free: bool,
    /// The neighbours in the slab.
    before: Option<NodeId>,
    after: Option<NodeId>,
}

/// Carves ranges from slabs, each known by a cheaply cloned `S`. Free neighbours merge, so space
/// is reused across sizes.
pub(super) struct Heap<S> {
    nodes: Vec<Node<S>>,
    /// Places in `nodes` that stand for no range, and can be reused.
    vacant: Vec<NodeId>,
    /// The size and id of each free range. They sort by size, so one search finds the best fit.
    free: BTreeSet<(usize, NodeId)>,
    used: usize,
}

impl<S: Clone> Heap<S> {
    pub fn new() -> Self {
        Self {
            nodes: Vec::new(),
            vacant: Vec::new(),
            free: BTreeSet::new(),
            used: 0,
        }
    }

    /// The bytes handed out.
    pub fn used(&self) -> usize {
        self.used
    }

    /// Adds a slab whose bytes are numbered from `offset`.
    pub fn add_slab(&mut self, slab: S, offset: usize, size: usize) {
        let id = self.add_node(Node {
            slab: Some(slab),
            offset,
            size,
            free: true,
            before: None,
            after: None,
        });
        self.free.insert((size, id));
    }

    /// Takes `size` bytes from one `end` of the smallest free range that has them.
    pub fn allocate(&mut self, size: usize, end: End) -> Option<Allocation<S>> {
        let (found, mut id) = *self.free.range((size, 0)..).next()?;
        self.free.remove(&(found, id));
        if found > size {
            let rest;
            (id, rest) = match end {
                End::Low => (id, self.split(id, size)),
                End::High => (self.split(id, found - size), id),
            };
            self.free.insert((found - size, rest));
        }
        let node = &mut self.nodes[id];
        let (slab, offset) = (node.slab.clone()?, node.offset);
        node.free = false;
        self.used += size;
        Some(Allocation {
            node: id,
            slab,
            offset,
            size,
        })
    }

    /// Cuts a free range that is off the free list after `size` bytes. Returns the second part.
    fn split(&mut self, id: NodeId, size: usize) -> NodeId {
        let node = &mut self.nodes[id];
        let after = node.after;
        let second = Node {
            slab: node.slab.clone(),
            offset: node.offset + size,
            size: node.size - size,
            free: true,
            before: Some(id),
            after,
        };
        node.size = size;
        let second = self.add_node(second);
        self.link(id, Some(second));
        self.link(second, after);
        second
    }

    /// Frees a range, and merges it with its free neighbours. Says whether its slab is now idle.
    pub fn release(&mut self, mut id: NodeId) -> bool {
        self.used -= self.nodes[id].size;
        if let Some(after) = self.unlist_if_free(self.nodes[id].after) {
            self.absorb(id, after);
        }
        if let Some(before) = self.unlist_if_free(self.nodes[id].before) {
            self.absorb(before, id);
            id = before;
        }
        self.nodes[id].free = true;
        self.free.insert((self.nodes[id].size, id));
        self.is_whole_slab(id)
    }

    /// The bytes in slabs of which nothing is in use.
    pub fn idle_bytes(&self) -> usize {
        self.idle().map(|(size, _)| size).sum()
    }

    /// Removes idle slabs, largest first, until they come to `bytes`. Returns them and their size.
    pub fn remove_idle(&mut self, bytes: usize) -> (Vec<S>, usize) {
        let (mut slabs, mut removed) = (Vec::new(), 0);
        for (size, id) in self.idle().collect::<Vec<_>>() {
            if removed >= bytes {
                break;
            }
            self.free.remove(&(size, id));
            slabs.extend(self.vacate(id));
            removed += size;
        }
        (slabs, removed)
    }

    /// The idle slabs, largest first. Free neighbours merge, so each is one range with none.
    fn idle(&self) -> impl Iterator<Item = (usize, NodeId)> {
        let free = self.free.iter().rev().copied();
        free.filter(|&(_, id)| self.is_whole_slab(id))
    }

    fn is_whole_slab(&self, id: NodeId) -> bool {
        self.nodes[id].before.or(self.nodes[id].after).is_none()
    }

    fn add_node(&mut self, node: Node<S>) -> NodeId {
        let id = self.vacant.pop().unwrap_or(self.nodes.len());
        match self.nodes.get_mut(id) {
            Some(place) => *place = node,
            None => self.nodes.push(node),
        }
        id
    }

    /// If `id` is free, takes it off the free list so that it can be merged.
    fn unlist_if_free(&mut self, id: Option<NodeId>) -> Option<NodeId> {
        id.filter(|&id| self.nodes[id].free && self.free.remove(&(self.nodes[id].size, id)))
    }

    /// Grows `id` over its neighbour `after`.
    fn absorb(&mut self, id: NodeId, after: NodeId) {
        self.nodes[id].size += self.nodes[after].size;
        self.link(id, self.nodes[after].after);
        self.vacate(after);
    }

    fn link(&mut self, id: NodeId, after: Option<NodeId>) {
        self.nodes[id].after = after;
        if let Some(after) = after {
            self.nodes[after].before = Some(id);
        }
    }

    fn vacate(&mut self, id: NodeId) -> Option<S> {
        self.vacant.push(id);
        self.nodes[id].slab.take()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLAB: usize = 64;

    /// The shortest run of free bytes that is at least `size` long.
    fn best_gap(model: &[[bool; SLAB]], size: usize) -> Option<usize> {
        let gaps = model.iter().flat_map(|slab| slab.split(|&used| used));
        gaps.map(<[bool]>::len).filter(|&gap| gap >= size).min()
    }

    #[test]
    fn it_agrees_with_a_map_of_bytes() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut heap, mut model, mut live) = (Heap::new(), [[false; SLAB]; 3], Vec::new());
            (0..model.len()).for_each(|slab| heap.add_slab(slab, 0, SLAB));
            for _ in 0..500 {
                let size = rng.usize(1..24);
                if live.is_empty() || rng.u8(..5) < 3 {
                    let end = if rng.bool() { End::Low } else { End::High };
                    let (best, found) = (best_gap(&model, size), heap.allocate(size, end));
                    assert_eq!(found.is_some(), best.is_some());
                    if let Some(Allocation {
                        node, slab, offset, ..
                    }) = found
                    {
                        let is_free = |used: &&bool| !**used;
                        let gap = match end {
                            End::Low => model[slab][offset..].iter().take_while(is_free).count(),
                            End::High => model[slab][..offset + size]
                                .iter()
                                .rev()
                                .take_while(is_free)
                                .count(),
                        };
                        assert_eq!(Some(gap), best);
                        model[slab][offset..offset + size].fill(true);
                        live.push((node, slab, offset..offset + size));
                    }
                } else {
                    let (id, slab, range) = live.swap_remove(rng.usize(..live.len()));
                    model[slab][range].fill(false);
                    assert_eq!(heap.release(id), !model[slab].contains(&true));
                }
                let idle = model.iter().filter(|slab| !slab.contains(&true)).count();
                assert_eq!(heap.idle_bytes(), idle * SLAB);
                assert_eq!(
                    heap.used(),
                    model.as_flattened().iter().filter(|&&used| used).count()
                );
            }
            live.into_iter().for_each(|(id, ..)| _ = heap.release(id));
            assert_eq!(heap.remove_idle(1).1, SLAB);
            assert_eq!(heap.remove_idle(usize::MAX).0.len(), 2);
            assert!(heap.allocate(1, End::Low).is_none());
        }
    }
}
