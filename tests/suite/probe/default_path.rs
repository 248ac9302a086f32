//! The library's own default buffer, and GDRCopy's device node.

use super::{Server, assert_healthy, assert_only, text};

#[test]
fn the_tuned_path_is_tried_and_a_fallback_is_reported() {
    let server = Server::new();
    let report = server.probe("");
    assert_healthy(&report);
    assert_eq!(report["devices"][0]["default_path"]["status"], "tuned");
    for (settings, id, why) in [
        ("host-pointer=0", "default_fallback", "another address"),
        // The first registration is that of probe's own page.
        (
            "fail=cuMemHostRegister@2:801",
            "default_fallback",
            "refused",
        ),
        ("fail=cuMemHostRegister:801", "test_failed", "801"),
        ("register=0", "unsupported", "cannot register"),
    ] {
        let report = server.probe(settings);
        assert_only(&report, id, "", "");
        let path = &report["devices"][0]["default_path"];
        assert_eq!(path["status"], "fallback", "{settings}");
        assert!(path["reason"].as_str().unwrap().contains(why), "{path}");
    }
    assert!(text(&mut server.command("")).contains("tuned path"));
    assert!(text(&mut server.command("register=0")).contains("cuMemHostAlloc)"));
}

#[test]
fn a_default_buffer_that_does_not_work_limits_the_verdict() {
    for (settings, evidence) in [
        ("fail=cuMemHostRegister@2", "999"),
        ("corrupt=1", "data check"),
    ] {
        let report = Server::new().probe(settings);
        assert_only(&report, "default_failed", evidence, "Method::Driver");
        assert_eq!(report["verdict"]["status"], "limited");
        let page = text(&mut Server::new().command(settings));
        let row = page.lines().find(|line| line.starts_with("0 ")).unwrap();
        assert!(row.ends_with("failed"), "{page}");
    }
}

#[test]
fn gdrcopys_node_is_a_fact_and_no_finding() {
    let server = Server::new();
    assert_eq!(server.probe("")["host"]["gdrcopy_node"], "missing");
    let report = server.write("dev/gdrdrv", "").probe("");
    assert_eq!(report["host"]["gdrcopy_node"], "ok");
    assert_healthy(&report);
}
