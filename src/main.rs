fn main() -> std::process::ExitCode {
    snigate::main()
}
