use dryserve_calibrate::compile_kernels;

#[test]
#[ignore = "needs NVRTC on LD_LIBRARY_PATH"]
fn nvrtc_compiles_every_kernel_and_only_prefill_spills_a_little() {
    for capability in [(8, 0), (9, 0)] {
        let compiled = compile_kernels(capability).unwrap();
        assert!(compiled.iter().all(|one| one.cubin.starts_with(b"\x7fELF")));
        let log: String = compiled.into_iter().map(|one| one.log).collect();
        assert!(!log.contains("warning"), "{log}");
        let kernels: Vec<_> = log.split("Compiling entry function ").skip(1).collect();
        assert_eq!(kernels.len(), 3 * 3 + 9, "{log}");
        for report in kernels {
            let before = report.split(" bytes stack frame").next().unwrap();
            let stack: u32 = before.rsplit(' ').next().unwrap().parse().unwrap();
            assert!(
                stack == 0 || (stack < 64 && report.starts_with("'prefill'")),
                "{report}"
            );
        }
    }
}
