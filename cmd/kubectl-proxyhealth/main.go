// Command kubectl-proxyhealth is the kubectl plugin that shows what a cluster's exporters see.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/prometheus/common/version"
	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	_ "k8s.io/client-go/plugin/pkg/client/auth" // the auth providers that kubectl accepts in a kubeconfig
	"k8s.io/klog/v2"

	"proxyhealth_exporter/cmd/kubectl-proxyhealth/internal/fleet"
	"proxyhealth_exporter/internal/buildinfo"
	"proxyhealth_exporter/internal/show/terminal"
)

func main() {
	buildinfo.Fill()
	klog.SetSlogLogger(slog.New(slog.DiscardHandler)) // what matters also comes back as an error
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	code := run(ctx, os.Args[1:], genericiooptions.IOStreams{In: os.Stdin, Out: os.Stdout, ErrOut: os.Stderr})
	stop()
	os.Exit(code)
}

// plugin is what the subcommands share.
type plugin struct {
	genericiooptions.IOStreams
	flags *genericclioptions.ConfigFlags
	// code is the exit code of a subcommand that gave no error.
	code int
}

func run(ctx context.Context, args []string, streams genericiooptions.IOStreams) int {
	p := &plugin{IOStreams: streams, flags: genericclioptions.NewConfigFlags(false)}
	root := &cobra.Command{
		Use:               "kubectl-proxyhealth",
		Annotations:       map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl proxyhealth"},
		Short:             "Show whether each node's Service rules match the Kubernetes API",
		Version:           version.Print("kubectl-proxyhealth"),
		SilenceErrors:     true,
		SilenceUsage:      true,
		CompletionOptions: cobra.CompletionOptions{HiddenDefaultCmd: true},
	}
	root.SetVersionTemplate("{{.Version}}\n")
	p.flags.AddFlags(root.PersistentFlags())
	root.PersistentFlags().Lookup("namespace").Usage = "Namespace of the exporters' pods. " +
		"Default: all, or kube-system if you may not list pods in all"
	root.AddCommand(p.status(), p.explain(), p.trace(), p.snapshot(), p.preflight())
	root.SetArgs(args)
	root.SetOut(p.Out)
	root.SetErr(p.ErrOut)
	if err := root.ExecuteContext(ctx); err != nil {
		fmt.Fprintln(p.ErrOut, "error:", terminal.Printable(strings.Join(strings.Fields(err.Error()), " ")))
		return fleet.ExitUnknown
	}
	return p.code
}

// client ignores the namespace of the kubeconfig's context, which is where the user works and not where exporters run.
func (p *plugin) client() (*fleet.Client, error) {
	cfg, err := p.flags.ToRESTConfig()
	if err != nil {
		return nil, err
	}
	return fleet.NewClient(cfg, *p.flags.Namespace)
}

// nodeName also takes node/NAME, as `kubectl get nodes -o name` prints it.
func nodeName(arg string) string { return strings.TrimPrefix(arg, "node/") }

func oneNode(cmd *cobra.Command, args []string) error {
	if len(args) != 1 || nodeName(args[0]) == "" {
		return errors.New("give one node: " + cmd.UseLine())
	}
	return nil
}
