package main

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/time/rate"
	"k8s.io/cli-runtime/pkg/printers"

	"proxyhealth_exporter/cmd/kubectl-proxyhealth/internal/fleet"
)

// format is the value of -o.
type format struct {
	value   string
	choices []string
}

func addFormat(cmd *cobra.Command, extra ...string) *format {
	f := &format{value: "text", choices: append([]string{"text", "json"}, extra...)}
	cmd.Flags().VarP(f, "output", "o", "Output format: "+strings.Join(f.choices, ", "))
	return f
}

func (f *format) String() string { return f.value }
func (f *format) Type() string   { return "format" }
func (f *format) isJSON() bool   { return f.value == "json" }

func (f *format) Set(value string) error {
	if !slices.Contains(f.choices, value) {
		return errors.New("must be one of " + strings.Join(f.choices, ", "))
	}
	f.value = value
	return nil
}

// withClient makes a subcommand's function.
func (p *plugin) withClient(do func(*fleet.Client, []string) error) func(*cobra.Command, []string) error {
	return func(_ *cobra.Command, args []string) error {
		c, err := p.client()
		if err != nil {
			return err
		}
		nodes := make([]string, len(args))
		for i, arg := range args {
			nodes[i] = nodeName(arg)
		}
		return do(c, nodes)
	}
}

func (p *plugin) status() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status [NODE...] [-l selector] [--service NAMESPACE/NAME]",
		Short: "One row a node, worst first, and what the failing nodes have in common",
		Long: "Shows one row a node, worst first, what the failing nodes have in common, and whom silent peers point at.\n" +
			"With --service it lists the nodes on which that Service is wrong, blocked or unanswered.\n" +
			"Exits 0 if all are in sync, 1 if any is wrong, and otherwise 2 if it can't tell for some.",
	}
	output := addFormat(cmd, "wide")
	selector := cmd.Flags().StringP("selector", "l", "", "Label selector for the nodes")
	noHeaders := cmd.Flags().Bool("no-headers", false, "Print only the rows")
	var service fleet.Name
	cmd.Flags().Var(&service, "service", "Ask about one Service")
	cmd.RunE = p.withClient(func(c *fleet.Client, nodes []string) (err error) {
		var s interface {
			ExitCode() int
			WriteTable(io.Writer, fleet.TableOptions) error
		}
		progress, erase := p.progress()
		if selection := (fleet.Selection{Names: nodes, Selector: *selector}); service == (fleet.Name{}) {
			s, err = c.Status(cmd.Context(), selection, progress)
		} else {
			s, err = c.Service(cmd.Context(), selection, service, progress)
		}
		erase()
		if err != nil {
			return err
		}
		if p.code = s.ExitCode(); output.isJSON() {
			return fleet.WriteJSON(p.Out, s)
		}
		return s.WriteTable(p.Out, fleet.TableOptions{Wide: output.value == "wide", NoHeaders: *noHeaders})
	})
	return cmd
}

// progress keeps one line up to date, if standard error is a terminal.
func (p *plugin) progress() (show func(done, total int), erase func()) {
	if !printers.IsTerminal(p.ErrOut) {
		return func(int, int) {}, func() {}
	}
	const nearEnd = 100 // the last answers are the slow ones, so each is shown
	width, pace := 0, rate.NewLimiter(rate.Every(100*time.Millisecond), 1)
	show = func(done, total int) {
		if pace.Allow() || total-done < nearEnd {
			width, _ = fmt.Fprintf(p.ErrOut, "\rAsked %d of %d nodes", done, total)
		}
	}
	return show, func() { fmt.Fprintf(p.ErrOut, "\r%*s\r", width, "") }
}

func (p *plugin) explain() *cobra.Command {
	cmd := &cobra.Command{Use: "explain NODE", Short: "What is wrong on a node, and what to do about it", Args: oneNode}
	output := addFormat(cmd)
	cmd.RunE = p.withClient(func(c *fleet.Client, nodes []string) error {
		x, err := c.Explain(cmd.Context(), nodes[0])
		switch {
		case err != nil:
			return err
		case output.isJSON():
			return fleet.WriteJSON(p.Out, x.JSON)
		}
		return x.WriteText(p.Out)
	})
	return cmd
}

func (p *plugin) trace() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "trace (NODE [--from ORIGIN] | --from-pod NAMESPACE/NAME) --to TARGET [--protocol tcp]",
		Short: "Follow one connection through a node's rules, or from a pod through the nodes at both ends",
		Long: "Follows one connection through a node's rules.\n" +
			"Exits 0 if it goes where the API calls for, 1 if not, and 2 if it can't tell.\n\n" +
			"With --from-pod it follows that pod's connection through its node, and then through those of a few endpoints.\n" +
			"Exits 1 if a node stops it or it goes unanswered, otherwise 2 if it can't tell, and else 0.",
	}
	output := addFormat(cmd)
	var conn fleet.Connection
	cmd.Flags().StringVar(&conn.To, "to", "", "Target: address:port or namespace/name[:port]")
	cmd.Flags().StringVar(&conn.From, "from", "", "Origin: outside, pod, node or an address. Default: all three")
	cmd.Flags().StringVar(&conn.Protocol, "protocol", "", "tcp, udp or sctp")
	var pod fleet.Name
	cmd.Flags().Var(&pod, "from-pod", "The client, in the place of NODE and --from")
	_ = cmd.MarkFlagRequired("to") // fails only for a flag that does not exist
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		switch {
		case pod == fleet.Name{}:
			return oneNode(cmd, args)
		case len(args) > 0 || conn.From != "":
			return errors.New("--from-pod gives both the node and the origin, so it takes no NODE and no --from")
		}
		return nil
	}
	cmd.RunE = p.withClient(func(c *fleet.Client, nodes []string) (err error) {
		if len(nodes) > 0 {
			p.code, err = c.Trace(cmd.Context(), nodes[0], conn, output.value, p.Out, p.ErrOut)
			return err
		}
		t, err := c.TraceFromPod(cmd.Context(), pod, conn)
		if err != nil {
			return err
		}
		if p.code = t.ExitCode(); output.isJSON() {
			return fleet.WriteJSON(p.Out, t)
		}
		return t.WriteText(p.Out)
	})
	return cmd
}

func (p *plugin) snapshot() *cobra.Command {
	cmd := &cobra.Command{Use: "snapshot NODE --file FILE", Short: "Save all that a node's verdict used", Args: oneNode}
	output := addFormat(cmd)
	file := cmd.Flags().String("file", "", "Where to save it on this machine; - is standard output")
	cmd.RunE = p.withClient(func(c *fleet.Client, nodes []string) error {
		switch {
		case *file == "":
			return errors.New("give --file: " + cmd.UseLine())
		case *file == "-" && printers.IsTerminal(p.Out):
			return errors.New("a snapshot is binary; redirect standard output, or name a file")
		}
		data, err := c.Snapshot(cmd.Context(), nodes[0], p.ErrOut)
		if err != nil {
			return err
		}
		if *file == "-" {
			_, err = p.Out.Write(data)
			return err
		}
		if err := fleet.Save(*file, data); err != nil {
			return err
		}
		if output.isJSON() {
			return fleet.WriteJSON(p.Out, map[string]any{"node": nodes[0], "file": *file, "bytes": len(data)})
		}
		_, err = fmt.Fprintf(p.Out, "Saved %s. Read it with: proxyhealth_exporter check --snapshot FILE\n", *file)
		return err
	})
	return cmd
}

func (p *plugin) preflight() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "preflight [NODE...] [-l selector]",
		Short: "Which nodes are ready for kube-proxy's nftables mode, and why the others are not",
		Long: "Asks each node what would break if kube-proxy moved to nftables mode, and groups those with the same findings.\n" +
			"Exits 0 if all are ready, 1 if something would break on any, and otherwise 2 if it can't tell for some.",
	}
	output := addFormat(cmd)
	selector := cmd.Flags().StringP("selector", "l", "", "Label selector for the nodes")
	mode := cmd.Flags().String("to-mode", fleet.ToMode, "The mode to ask about")
	limit := cmd.Flags().Int("concurrency", 10, "How many nodes work at once. Each lists the cluster's Services and EndpointSlices")
	cmd.RunE = p.withClient(func(c *fleet.Client, nodes []string) error {
		switch {
		case *mode != fleet.ToMode:
			return fmt.Errorf("--to-mode: %q is not %s, the only mode that preflight knows", *mode, fleet.ToMode)
		case *limit < 1:
			return errors.New("--concurrency must be at least 1")
		}
		progress, erase := p.progress()
		r, err := c.Preflight(cmd.Context(), fleet.Selection{Names: nodes, Selector: *selector}, *limit, progress)
		erase()
		if err != nil {
			return err
		}
		if p.code = r.ExitCode(); output.isJSON() {
			return fleet.WriteJSON(p.Out, r)
		}
		return r.WriteText(p.Out)
	})
	return cmd
}
