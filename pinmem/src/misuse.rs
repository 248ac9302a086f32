//! Misuse that must not compile.
//!
//! Each case is a pair of doctests that differ only in the bracketed part: the first must fail
//! with the given error, and its twin must compile. rustdoc checks the error's code only on
//! nightly or with `RUSTC_BOOTSTRAP=1`; elsewhere the twin rules out a failure by accident.

macro_rules! program {
    ($attributes:expr, $($body:literal)+) => {
        concat!(
            "```", $attributes, "\n",
            "use pinmem::*;\n",
            "use std::sync::Arc;\n",
            "fn case(\n",
            "    device: Device, stream: Stream, other: Stream, options: RegisterOptions,\n",
            "    mut host: PinnedBuffer<u8>, mut gpu: DeviceBuffer<u8>, mut plain: Vec<u8>,\n",
            ") -> Result<()> {\n",
            $($body, " ",)+
            // Some checks fail only when code is generated, so the function must be in use.
            "\nOk(())\n}\nstd::hint::black_box(case as fn(_, _, _, _, _, _, _) -> _);\n```",
        )
    };
}

macro_rules! cases {
    ($($name:ident, $code:ident: $before:literal [$wrong:literal, $right:literal] $after:literal;)*) => {$(
        #[doc = program!(concat!("compile_fail,", stringify!($code)), $before $wrong $after)]
        #[doc = program!("no_run", $before $right $after)]
        mod $name {}
    )*};
}

// The host keeps out while the GPU is at work.
cases! {
    write_during_a_scoped_upload, E0502:
        "stream.scope(|s| { s.upload(&host, &mut gpu)?;" ["host[0] = 1;", "let _ = host[0] + 1;"] "Ok(()) })?;";
    read_during_a_scoped_download, E0502:
        "stream.scope(|s| { s.download(&gpu, &mut host)?;" ["host[0]", "plain[0]"] "+ 1; Ok(()) })?;";
    read_after_forgetting_a_scoped_download, E0502:
        "stream.scope(|s| { std::mem::forget(s.download(&gpu, &mut host)?);"
        ["host[0]", "plain[0]"] "+ 1; Ok(()) })?;";
    read_during_a_scoped_loan, E0502:
        "stream.scope(|s| { s.lend(&mut host, |_| Ok(()))?;" ["host[0]", "plain[0]"] "+ 1; Ok(()) })?;";
    write_from_the_launch_closure, E0499:
        "stream.scope(|s| s.lend(&mut host, |_| {" ["host.fill(1);", "plain.fill(1);"] "Ok(()) }).map(drop))?;";
    free_during_a_scoped_upload, E0597:
        "stream.scope(|s| { s.upload(&host, &mut gpu)?;" ["drop(host);", "drop(plain);"] "Ok(()) })?;";
    two_downloads_into_one_buffer, E0499:
        "stream.scope(|s| { s.download(&gpu, &mut host)?;
         other.scope(|t| t.download(&gpu," ["&mut host", "&mut plain"] ").map(drop)) })?;";
    write_during_an_owned_upload, E0382:
        "let running = stream.upload(host, gpu)?;" ["", "(host, _) = running.wait()?;"] "host[0] = 1;";
    read_during_an_owned_download, E0382:
        "let running = stream.download(gpu, host)?;" ["", "(_, host) = running.wait()?;"] "host[0] + 1;";
    read_during_an_owned_loan, E0382:
        "let running = stream.lend(host, |_| Ok(()))?;" ["", "host = running.wait()?;"] "host[0] + 1;";
    read_through_a_transfer, E0608:
        "let (_, host) = stream.download(gpu, host)?.split(); host" ["", ".wait()?"] "[0] + 1;";
}

// Borrows last for as long as the work can.
cases! {
    a_borrow_that_ends_before_the_scope, E0597:
        "stream.scope(|s| { let local = vec![0u8]; s.upload(" ["&local", "&plain"] ", &mut gpu)?; Ok(()) })?;";
    a_loan_that_ends_before_the_scope, E0597:
        "stream.scope(|s| { let mut local = vec![0u8];
         s.lend(" ["&mut local", "&mut host"] ", |_| Ok(()))?; Ok(()) })?;";
    a_scope_that_escapes, E0521:
        "let mut kept = None; stream.scope(|s| { kept = Some(" ["s", "s.stream().clone()"] "); Ok(()) })?;";
    a_scope_on_another_thread, E0277:
        "stream.scope(|s| { std::thread::scope(|t| { t.spawn(||"
        ["s.stream()", "other"] ".synchronize()); }); Ok(()) })?;";
    a_borrow_in_an_owned_upload, E0597:
        "stream.upload(" ["&host", "Arc::new(host)"] ", gpu)?;";
    a_borrow_in_an_owned_download, E0597:
        "stream.download(gpu, Part::new(" ["&mut host", "host"] ", ..))?;";
    a_borrow_in_an_owned_loan, E0597:
        "stream.lend((gpu," ["&mut host", "host"] "), |_| Ok(()))?;";
    a_detached_borrow, E0597:
        "stream.scope(|s| { s.upload(" ["&host", "host"] ", gpu)?.detach(); Ok(()) })?;";
    a_slice_that_escapes_its_registration, E0521:
        "let mut kept = None; options.with_slice(&device, &mut plain, |pinned| {
         kept = Some(" ["pinned", "pinned.to_vec()"] "); Ok(()) })?;";
    a_copy_that_outlasts_its_registration, E0521:
        "stream.scope(|s| { let (gpu, host) = (&gpu, &mut host);
         options.with_slice(&device, &mut plain, move |pinned| {
         let host = host; s.download(gpu," ["pinned", "host"] ").map(drop) }) })?;";
    a_registered_vec_that_grows, E0599:
        "Registered::new(&device, plain)?" ["", ".into_inner()?"] ".push(1);";
}

// Only memory that is writable and not shared is a destination.
cases! {
    a_shared_host_destination, E0277:
        "stream.download_blocking(&gpu," ["&host", "&mut host"] ")?;";
    a_shared_slice_destination, E0277:
        "stream.download_blocking(&gpu, &" ["", "mut"] "plain[..])?;";
    a_shared_device_destination, E0277:
        "stream.upload_blocking(&host, gpu." ["slice", "slice_mut"] "(..)?)?;";
    a_counted_destination, E0277:
        "stream.download(gpu," ["Arc::new(host)", "host"] ")?;";
    a_read_only_destination, E0277:
        "stream.download(gpu," ["RegisteredReadOnly", "Registered"] "::new(&device, plain)?)?;";
    a_read_only_destination_in_disguise, E0277:
        "stream.download_blocking(&gpu, &mut Part::new("
        ["RegisteredReadOnly", "Registered"] "::new(&device, plain)?, ..))?;";
    a_write_to_read_only_memory, E0594:
        "let mut pinned =" ["RegisteredReadOnly", "Registered"] "::new(&device, plain)?; pinned[0] = 1;";
    a_copy_of_device_memory_onto_itself, E0502:
        "let mut second = DeviceBuffer::<u8>::zeroed(&device, 1)?; stream.copy_blocking(&gpu, &mut" ["gpu", "second"] ")?;";
    a_copy_within_the_gpu_from_the_host, E0277:
        "stream." ["copy", "upload"] "(host, gpu)?;";
    a_copy_the_wrong_way_round, E0277:
        "stream." ["upload", "download"] "(gpu, host)?;";
}

// Types that say what the memory is.
cases! {
    a_slice_of_write_combined_memory, E0308:
        "let _: &[u8] = &" ["WriteCombinedBuffer", "PinnedBuffer"] "::<u8>::zeroed(&device, 1)?;";
    elements_that_are_not_plain_data, E0277:
        "AllocOptions::new().zeroed::<" ["bool", "u8"] ">(&device, 1)?;";
    registered_elements_that_are_not_plain_data, E0277:
        "options.with_slice(&device, &mut [" ["&1u8", "1u8"] "], |_| Ok(()))?;";
    ends_of_different_types, E0271:
        "stream.upload_blocking(&[" ["1i8", "1u8"] "], gpu)?;";
    an_array_that_would_move_with_its_transfer, E0277:
        "stream.upload(" ["[1u8]", "&[1u8]"] ", gpu)?;";
    registration_flags_for_an_allocation, E0308:
        "AllocOptions::new().flags(" ["RegisterFlags", "AllocFlags"] "::PORTABLE);";
    allocation_flags_for_a_registration, E0308:
        "options.flags(" ["AllocFlags", "RegisterFlags"] "::PORTABLE);";
}

// The traits are sealed.
cases! {
    an_owner_from_outside, E0277:
        "struct Mine; impl std::ops::Deref for Mine { type Target = [u8]; fn deref(&self) -> &[u8] { &[] } }
         trait Open { type Item; } impl" ["Owner", "Open"] "for Mine { type Item = u8; }";
    a_destination_from_outside, E0277:
        "struct Mine; trait Open {} impl" ["HostDest", "Open"] "for Mine {}";
    pinned_memory_from_outside, E0277:
        "struct Mine; trait Open {} impl" ["PinnedMemory", "Open"] "for Mine {}";
    naming_the_seal, E0603:
        "use pinmem::" ["transfer::endpoint::sealed::Sealed", "Endpoint"] "as Trait;";
    unwrapping_a_transfer_without_a_wait, E0277:
        "stream.download(gpu, host)?.split().1" [".into_ready(&Default::default())", ".wait()?"] ";";
}

#[cfg(feature = "staging")]
cases! {
    one_destination_twice_in_a_plan, E0499:
        "let (mut second, mut plan) = (DeviceBuffer::<u8>::zeroed(&device, 1)?, StagingPlan::new());
         plan.upload(&plain, &mut gpu).upload(&plain," ["&mut gpu", "&mut second"] ");";
    a_read_of_a_slice_that_a_plan_will_write, E0502:
        "let mut plan = StagingPlan::new(); plan.download(&gpu, &mut plain);"
        ["plain[0]", "host[0]"] "+ 1; Stager::new(&device).run(&stream, plan)?;";
    freeing_a_buffer_that_is_in_a_plan, E0505:
        "let mut plan = StagingPlan::new(); plan.upload(&plain, &mut gpu);"
        ["drop(gpu);", "drop(host);"] "Stager::new(&device).run(&stream, plan)?;";
    a_planned_copy_into_shared_memory, E0277:
        "StagingPlan::new().copy(&gpu," ["&host", "&mut host"] ");";
    a_read_of_pinned_memory_that_a_plan_will_write, E0502:
        "let file = std::fs::File::open(\"a\")?; let mut plan = StagingPlan::new();
         plan.copy(FileRange::new(&file, 0, 1), &mut host);"
        ["host[0]", "plain[0]"] "+ 1; Stager::new(&device).run(&stream, plan)?;";
    a_planned_copy_between_files, E0080:
        "let file = std::fs::File::open(\"a\")?; let range = FileRange::<u8>::new(&file, 0, 1);
         StagingPlan::new().copy(range," ["range", "&mut host"] ");";
    a_file_on_a_stream, E0277:
        "let file = std::fs::File::open(\"a\")?;
         stream.upload_blocking(" ["FileRange::<u8>::new(&file, 0, 1)", "&host"] ", gpu)?;";
    a_loan_of_a_file, E0080:
        "let file = std::fs::File::open(\"a\")?;
         stream.scope(|s| s.lend(" ["FileRange::<u8>::new(&file, 0, 1)", "&host"] ", |_| Ok(())).map(drop))?;";
    a_planned_upload_into_shared_device_memory, E0277:
        "StagingPlan::new().upload(&plain," ["&gpu", "&mut gpu"] ");";
}

#[cfg(feature = "safetensors")]
cases! {
    a_write_during_a_scoped_snapshot, E0502:
        "let (mut snapshot, mut saver) = (safetensors::Snapshot::new(), safetensors::Saver::new());
         saver.tensor(\"a\", safetensors::Dtype::U8, &[1], &gpu);
         stream.scope(|s| { snapshot.take_scoped(s, &saver)?;"
        ["other.upload_blocking(&host, &mut gpu)", "other.download_blocking(&gpu, &mut host)"] "})?;";
    a_saver_that_ends_before_its_snapshot, E0597:
        "let (mut snapshot, outer) = (safetensors::Snapshot::new(), safetensors::Saver::new());
         stream.scope(|s| { let inner = safetensors::Saver::new();
         snapshot.take_scoped(s," ["&inner", "&outer"] ").map(drop) })?;";
    a_borrow_in_an_owned_snapshot, E0597:
        "let mut saver = safetensors::Saver::new();
         saver.tensor(\"a\", safetensors::Dtype::U8, &[1]," ["&gpu", "Arc::new(gpu)"] ");
         safetensors::Snapshot::new().take(&stream, saver)?;";
    a_new_snapshot_while_the_last_is_saved, E0502:
        "let mut snapshot = safetensors::Snapshot::new(); let saver = snapshot.saver()?;"
        ["", "drop(saver);"] "snapshot.take(&stream, safetensors::Saver::new())?;";
    a_load_into_shared_memory, E0277:
        "let checkpoint = safetensors::Checkpoint::open(\"a\")?;
         safetensors::Loader::new().fill(checkpoint.view(\"a\")?," ["&gpu", "&mut gpu"] ");";
    an_upload_into_a_tensor_that_a_saver_holds, E0502:
        "let mut saver = safetensors::Saver::new(); saver.tensor(\"a\", safetensors::Dtype::U8, &[1], &gpu);"
        ["stream.upload_blocking(&host, &mut gpu)?;", "stream.download_blocking(&gpu, &mut host)?;"] "";
}

// Owned parts are held one by one, and a `Vec` of them as a whole.
cases! {
    a_part_in_flight, E0382:
        "let mut back = host.split_off(1)?; stream.upload(back, gpu)?;" ["back", "host"] "[0] = 1;";
    a_borrow_in_a_lent_vec, E0597:
        "stream.lend(vec![" ["&mut host", "host"] "], |_| Ok(()))?;";
}

#[cfg(feature = "batch")]
cases! {
    a_write_during_a_scoped_batch, E0502:
        "stream.scope(|s| { s.upload(Pieces::new(host.chunks(1)), &mut gpu)?;"
        ["host[0] = 1;", "plain[0] = 1;"] "Ok(()) })?;";
    a_read_during_scoped_rows, E0502:
        "stream.scope(|s| { s.download(&gpu, Rows::new(&mut host, 1, 2))?;" ["host[0]", "plain[0]"] "+ 1; Ok(()) })?;";
    a_borrow_in_an_owned_batch, E0597:
        "stream.upload(Pieces::new([" ["&host", "host"] "]), gpu)?;";
    shared_pieces_as_a_destination, E0277:
        "stream.download_blocking(&gpu, Pieces::new(host." ["chunks", "chunks_mut"] "(1)))?;";
    one_buffer_as_two_destinations, E0499:
        "stream.download_blocking(&gpu, Pieces::new([&mut host[..], &mut" ["host", "plain"] "[..]]))?;";
    a_loan_of_pieces, E0080:
        "stream.lend(" ["Pieces::new([gpu])", "vec![gpu]"] ", |_| Ok(()))?;";
    a_loan_of_rows_in_flight, E0080:
        "let gpu = stream.hold(" ["Rows::new(gpu, 1, 2)", "gpu"] ")?; stream.lend(gpu, |_| Ok(()))?;";
    a_part_of_pieces, E0080:
        "stream.upload(host," ["Part::new(Pieces::new([gpu]), ..)", "Pieces::new([Part::new(gpu, ..)])"] ")?;";
    rows_of_pieces, E0080:
        "stream.upload(host, Rows::new(" ["Pieces::new([gpu])", "gpu"] ", 1, 2))?;";
    pieces_of_rows, E0080:
        "stream.upload(host, Pieces::new([" ["Rows::new(gpu, 1, 2)", "gpu"] "]))?;";
    a_fill_of_host_memory, E0277:
        "let _ = Rows::new(" ["host", "gpu"] ", 1, 2).fill(0);";
}

#[cfg(feature = "graph")]
cases! {
    a_write_during_a_launch, E0382:
        "let mut graphs = Graphs::new(&device, (host, gpu)); let running = stream.launch(graphs, 0)?;"
        ["", "graphs = running.wait()?;"] "graphs.buffers().0[0] = 1;";
    a_read_during_a_scoped_launch, E0499:
        "let mut graphs = Graphs::new(&device, (host, gpu)); stream.scope(|s| { s.launch(&mut graphs, 0)?;"
        ["graphs.buffers().0[0]", "plain[0]"] "+ 1; Ok(()) })?;";
    a_view_kept_across_a_launch, E0499:
        "let mut graphs = Graphs::new(&device, (host, gpu)); let kept =" ["&*graphs.buffers().0;", "graphs.buffers().0.to_vec();"]
        "stream.launch_blocking(&mut graphs, 0)?; kept[0] + 1;";
    a_view_kept_from_a_recording, E0521:
        "let mut graphs = Graphs::new(&device, (host, gpu)); let mut kept = None;
         graphs.record(0, |_, (host, _)| { kept = Some(" ["host", "host.to_vec()"] "); Ok(()) })?;";
    a_recorder_that_escapes, E0521:
        "let mut graphs = Graphs::new(&device, (host, gpu)); let mut kept = None;
         graphs.record(0, |r, _| { kept = Some(" ["r", "r.stream().clone()"] "); Ok(()) })?;";
    a_recorder_on_another_thread, E0277:
        "let mut graphs = Graphs::new(&device, (host, gpu)); graphs.record(0, |r, _| { std::thread::scope(|t| { t.spawn(||"
        ["r.stream()", "stream"] ".is_done()); }); Ok(()) })?;";
    replacing_a_graphs_buffer, E0308:
        "let mut graphs = Graphs::new(&device, host); let new = PinnedBuffer::zeroed(&device, 1)?;"
        ["*graphs.buffers() = new;", "graphs.buffers().copy_from_slice(&new);"] "";
    graphs_of_a_borrow, E0277:
        "Graphs::new(&device," ["&mut host", "host"] ");";
    a_borrow_in_an_owned_launch, E0597:
        "let mut graphs = Graphs::new(&device, (host, gpu)); stream.launch(" ["&mut graphs", "graphs"] ", 0)?;";
    a_graph_that_writes_shared_memory, E0277:
        "Graphs::new(&device, (host," ["Arc::new(gpu)", "gpu"] ")).record(0, |r, (host, gpu)| r.upload(host, gpu))?;";
}

#[cfg(feature = "arena")]
cases! {
    an_upload_of_an_arena, E0277:
        "let arena = Arena::new(&device, 8)?;" ["stream.upload(arena, gpu)", "stream.lend(arena, |_| Ok(()))"] "?;";
    an_arena_in_a_plan, E0277:
        "let arena = Arena::new(&device, 8)?; StagingPlan::new().copy(" ["&arena", "&host"] ", gpu);";
    a_download_into_an_arena, E0277:
        "let arena = Arena::new(&device, 8)?; stream.download(gpu," ["arena", "host"] ")?;";
    a_reset_under_a_live_reference, E0502:
        "let mut arena = Arena::new(&device, 8)?; let link = arena.alloc(1u8)?;
         let value =" ["", "*"] "arena.get(link)?; arena.reset(); value + 1;";
    a_loan_under_a_live_reference, E0505:
        "let mut arena = Arena::new(&device, 8)?; let link = arena.alloc(1u8)?;
         let value =" ["", "*"] "arena.get(link)?; stream.lend(arena, |_| Ok(()))?; value + 1;";
    following_a_link_during_a_loan, E0502:
        "let mut arena = Arena::new(&device, 8)?; let link = arena.alloc(1u8)?;
         stream.scope(|s| { s.lend(&" ["mut", ""] "arena, |_| Ok(()))?; arena.get(link).map(drop) })?;";
}
