package config

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/alecthomas/kingpin/v2"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
)

const (
	serveCommand     = "serve"
	checkCommand     = "check"
	traceCommand     = "trace"
	snapshotCommand  = "snapshot"
	diffCommand      = "diff"
	preflightCommand = "preflight"
)

func (f *flags) addCommands() {
	f.app.Command(serveCommand, "Serve metrics and health until stopped. This is the default.")

	check := f.app.Command(checkCommand, "Compare once. Exits 0 when in sync, 1 on a mismatch and 2 when it can't tell.")
	f.addOutput(check)
	check.Flag("service", "Show where the traffic of a Service goes: NAMESPACE/NAME, or ADDRESS[:PORT].").
		PlaceHolder("SERVICE").StringVar(&f.service)
	f.addSettle(check)

	trace := f.app.Command(traceCommand,
		"Follow one connection, rule by rule. Exits 0 if it goes where the API calls for, 1 if not and 2 when it can't tell.")
	f.addOutput(trace)
	trace.Flag("to", "Where the connection goes: ADDRESS:PORT or NAMESPACE/NAME[:PORT].").
		PlaceHolder("TARGET").StringVar(&f.to)
	trace.Flag("from", "Where it comes from: outside, pod, node or an address. Default: the first three.").
		PlaceHolder("ORIGIN").StringVar(&f.from)
	trace.Flag("protocol", "tcp, udp or sctp. Default: every protocol that the port has.").
		PlaceHolder("PROTOCOL").StringVar(&f.protocol)
	f.addSettle(trace)

	save := f.app.Command(snapshotCommand, "Save all that the verdict uses, for check and trace to read later.")
	save.Flag("file", "Where to write the snapshot; - is standard output.").
		PlaceHolder("FILE").StringVar(&f.file)

	diff := f.app.Command(diffCommand,
		"Compare two snapshots of one node. Exits 0 if no connection's fate differs, 1 if some does and 2 when it can't tell.")
	f.addOutput(diff)
	diff.Arg("before", "The earlier snapshot; - is standard input.").StringVar(&f.before)
	diff.Arg("after", "The later one.").StringVar(&f.after)

	preflight := f.app.Command(preflightCommand,
		"Say what would break if kube-proxy changed mode. Exits 0 if nothing would, 1 if something would and 2 when it can't tell.")
	f.addOutput(preflight)
	preflight.Flag("to-mode", "The mode to ask about: nftables.").PlaceHolder("MODE").StringVar(&f.toMode)

	for _, command := range []*kingpin.CmdClause{check, trace, save, diff, preflight} {
		if command != diff {
			f.addInput(command)
		}
		for _, flag := range command.Model().Flags {
			command.GetFlag(flag.Name).Envar(envName(flag.Name))
		}
	}
}

func (f *flags) addSettle(command *kingpin.CmdClause) {
	command.Flag("settle", "How long to let changes in flight reach the kernel.").Default("5s").StringVar(&f.settle)
}

func (f *flags) addOutput(command *kingpin.CmdClause) {
	command.Flag("output", "Format of the result: text or json.").Default("text").StringVar(&f.output)
}

func (f *flags) addInput(command *kingpin.CmdClause) {
	in := &f.config.Input
	command.Flag("rules", "Read saved iptables-save, ip6tables-save or nft list output instead of this node. Takes several files; - is standard input.").
		PlaceHolder("FILE").StringsVar(&in.Rules)
	command.Flag("objects", "With --rules, the output of kubectl get nodes,services,endpointslices -A, as JSON or YAML. Repeatable.").
		PlaceHolder("FILE").StringsVar(&in.Objects)
	command.Flag("snapshot", "Read a file that the snapshot command wrote instead of this node.").
		PlaceHolder("FILE").StringVar(&in.Snapshot)
	command.Arg("rules-file", "More files for --rules.").StringsVar(&f.moreRules)
}

func (f *flags) finishCommand(command string) error {
	if err := f.finishInput(); err != nil {
		return err
	}
	switch {
	case command == snapshotCommand && f.file == "":
		return errors.New("snapshot needs --file; - is standard output")
	case command == snapshotCommand:
		f.config.Snapshot = &Snapshot{File: f.file}
		return nil
	case f.output != "text" && f.output != "json":
		return fmt.Errorf("--output: %q is neither text nor json", f.output)
	case command == traceCommand:
		return f.finishTrace()
	case command == diffCommand:
		return f.finishDiff()
	case command == preflightCommand:
		return f.finishPreflight()
	}
	return f.finishCheck()
}

func (f *flags) finishDiff() error {
	file := strings.NewReplacer(standardInput, "-").Replace
	f.config.Diff = &Diff{Before: file(f.before), After: file(f.after), JSON: f.output == "json"}
	switch {
	case f.before == "" || f.after == "":
		return errors.New("diff needs two snapshots: BEFORE and AFTER")
	case f.before == standardInput && f.after == standardInput:
		return errors.New("only one of the files can be standard input")
	}
	return nil
}

func (f *flags) finishPreflight() error {
	f.config.Preflight = &Preflight{JSON: f.output == "json"}
	switch service.Mode(f.toMode) {
	case service.ModeNFTables:
		return nil
	case "":
		return errors.New("preflight needs --to-mode nftables")
	default:
		return fmt.Errorf("--to-mode: %q is not nftables, the only mode that preflight knows", f.toMode)
	}
}

func (f *flags) finishInput() error {
	in := &f.config.Input
	in.Objects = slices.DeleteFunc(in.Objects, func(path string) bool { return path == "" })
	all := slices.Concat(in.Rules, f.moreRules, in.Objects, []string{in.Snapshot})
	switch {
	case len(in.Rules) == 0 && len(f.moreRules) > 0:
		return fmt.Errorf("unexpected %q: saved rules must follow --rules", f.moreRules[0])
	case in.Snapshot != "" && len(in.Rules)+len(in.Objects) > 0:
		return errors.New("--snapshot holds the rules and the objects, so it can't be given with --rules or --objects")
	case len(in.Rules) == 0 && len(in.Objects) > 0:
		return errors.New("--objects needs --rules")
	case slices.Contains(in.Rules, "") || slices.Contains(f.moreRules, ""):
		return errors.New("--rules: the file name is empty")
	case slices.Contains(all[slices.Index(all, "-")+1:], "-"):
		return errors.New("only one of the files can be standard input")
	}
	in.Rules = append(in.Rules, f.moreRules...)
	return nil
}

func (f *flags) finishCheck() (err error) {
	c := &Check{JSON: f.output == "json", Rules: f.config.Input.Rules, Objects: cmp.Or(f.config.Input.Objects...)}
	f.config.Check = c
	if target, _ := service.ParseTarget(f.service); target.Addr.IsValid() {
		c.Address = target
	} else if f.service != "" {
		if c.Service, err = service.ParseName(f.service); err != nil {
			return blame("service", fmt.Errorf("%w, nor an address", err))
		}
	}
	return blame("settle", parseDuration(&c.Settle, f.settle, 0))
}

func (f *flags) finishTrace() (err error) {
	t := &Trace{JSON: f.output == "json"}
	f.config.Trace = t
	if f.to == "" {
		return errors.New("trace needs --to, with ADDRESS:PORT or NAMESPACE/NAME[:PORT]")
	}
	if t.To, err = service.ParseTarget(f.to); err != nil {
		return blame("to", err)
	}
	if t.To.Addr.IsValid() && t.To.Port == 0 {
		return fmt.Errorf("--to: %v needs a port, as in %v", t.To.Addr, netip.AddrPortFrom(t.To.Addr, 443))
	}
	if err := parseDuration(&t.Settle, f.settle, 0); err != nil {
		return blame("settle", err)
	}
	if f.protocol != "" {
		var ok bool
		if t.To.Protocol, ok = inet.ParseProtocol(f.protocol); !ok {
			return fmt.Errorf("--protocol: %q is none of tcp, udp and sctp", f.protocol)
		}
	}
	if f.from == "" {
		return nil
	}
	from, err := service.ParseClient(f.from)
	if t.From = &from; from.Addr.IsValid() && t.To.Addr.IsValid() && from.Addr.Is4() != t.To.Addr.Is4() {
		return fmt.Errorf("--from: %v and %v are of different IP families", from.Addr, t.To.Addr)
	}
	return blame("from", err)
}
