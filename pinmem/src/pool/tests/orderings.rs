//! The shipped `biased` code under loom, which tries every order that the memory
//! model allows and reports accesses to a value that are not ordered.
//! Run with `RUSTFLAGS='--cfg pinmem_loom' cargo test -p pinmem --lib ::orderings::`.
//!
//! loom cannot model a fence that one thread imposes on the others. The system promises that it
//! acts as if each owner had run a full fence of its own, and that is the form checked here.

use std::sync::Arc;

use loom::cell::Cell;
use loom::sync::Mutex;
use loom::thread;

use crate::pool::biased::{Bypass, Owner, Visitor};

/// A count that loom watches for races.
type Count = Cell<usize>;

fn zero() -> Count {
    Cell::new(0)
}

fn increment(count: &mut Count) {
    count.set(count.get() + 1);
}

/// Tries to increment `times` times on another thread, which returns how often it got in.
fn spawn_owner(mut owner: Owner<Count>, times: usize) -> thread::JoinHandle<usize> {
    thread::spawn(move || (0..times).filter_map(|_| owner.with(increment)).count())
}

/// Increments every count as the pool would visit it, and returns their sum. loom never ends if
/// threads can wait for ever, so this gives up after a second try.
fn visit(visitor: &Mutex<Visitor<Count>>, bypass: &Bypass) -> Option<usize> {
    let mut guard = bypass.begin();
    (0..2).find_map(|_| {
        let mut visitor = visitor.lock().unwrap();
        let counts = visitor.try_visit(&mut guard)?;
        Some(counts.fold(0, |sum, count| {
            increment(count);
            sum + count.get()
        }))
    })
}

fn new_visitor() -> (Arc<Mutex<Visitor<Count>>>, Arc<Bypass>) {
    let visitor = Visitor::new();
    let bypass = visitor.bypass();
    (Arc::new(Mutex::new(visitor)), bypass)
}

/// Three threads have too many schedules to try all, so those with more preemptions are left out.
fn check_with_few_preemptions(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(model);
}

#[test]
fn an_owner_and_the_visitor_see_each_others_writes() {
    loom::model(|| {
        let (visitor, bypass) = new_visitor();
        let owner = spawn_owner(visitor.lock().unwrap().new_owner(zero), 2);
        let visits = visit(&visitor, &bypass).iter().count();
        let entered = owner.join().unwrap();
        assert_eq!(visit(&visitor, &bypass), Some(entered + visits + 1));
    });
}

#[test]
fn an_owner_stays_out_until_the_last_guard_has_gone() {
    check_with_few_preemptions(|| {
        let (visitor, bypass) = new_visitor();
        let owner = spawn_owner(visitor.lock().unwrap().new_owner(zero), 1);
        let (other_visitor, other_bypass) = (visitor.clone(), bypass.clone());
        let other = thread::spawn(move || visit(&other_visitor, &other_bypass));
        let visits = visit(&visitor, &bypass).iter().count();
        let visits = visits + other.join().unwrap().iter().count();
        let entered = owner.join().unwrap();
        assert_eq!(visit(&visitor, &bypass), Some(entered + visits + 1));
    });
}

#[test]
fn a_new_owner_sees_the_last_ones_writes() {
    loom::model(|| {
        let mut visitor = Visitor::new();
        let first = spawn_owner(visitor.new_owner(zero), 1);
        // This is the first owner's value if that has ended already, and otherwise a new one.
        assert!(visitor.new_owner(zero).with(increment).is_some());
        assert_eq!(first.join().unwrap(), 1);
    });
}

#[test]
fn an_owner_that_is_made_during_a_visit_stays_out() {
    check_with_few_preemptions(|| {
        let (visitor, bypass) = new_visitor();
        let first = spawn_owner(visitor.lock().unwrap().new_owner(zero), 1);
        let source = visitor.clone();
        let second = thread::spawn(move || {
            let mut owner = source.lock().unwrap().new_owner(zero);
            owner.with(increment).into_iter().count()
        });
        let visits = visit(&visitor, &bypass).iter().count();
        let entered = first.join().unwrap() + second.join().unwrap();
        assert!(visit(&visitor, &bypass) > Some(entered + visits));
    });
}

#[test]
fn the_queues_hold_keeps_an_owner_out_after_the_guard_has_gone() {
    loom::model(|| {
        let (visitor, bypass) = new_visitor();
        let owner = spawn_owner(visitor.lock().unwrap().new_owner(zero), 2);
        let mut guard = bypass.begin();
        let seen = (visitor.lock().unwrap().try_visit(&mut guard))
            .map(|counts| counts.map(|count| count.get()).sum());
        let _hold = bypass.clone().hold();
        drop(guard);
        let entered = owner.join().unwrap();
        assert!(seen.is_none_or(|seen: usize| seen == entered));
    });
}
