package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/util/exec"
)

const (
	// execTimeout is ample for a command that reads a large node's rules and lists the API.
	execTimeout = 5 * time.Minute
	maxOutput   = 512 << 20
	maxMessages = 64 << 10
)

// outcome is what a command gave on a node.
type outcome struct {
	code           int
	stdout, stderr []byte
}

// failure gives the command's own reason, in one line.
func (o outcome) failure(command string) error {
	text := strings.TrimSpace(string(o.stderr))
	if strings.Contains(text, fmt.Sprintf("expected command but got %q", command)) {
		return fmt.Errorf("the exporter on this node is too old for %s; upgrade it", command)
	}
	last := strings.TrimPrefix(text[strings.LastIndex(text, "\n")+1:], "proxyhealth_exporter: ")
	return errors.New(cmp.Or(last, fmt.Sprintf("%s ended on the node with code %d", command, o.code)))
}

// boundedBuffer keeps a node from filling this machine's memory.
type boundedBuffer struct {
	data  []byte
	limit int
	full  bool
}

func (b *boundedBuffer) Write(p []byte) (int, error) {
	if b.full = b.full || len(b.data)+len(p) > b.limit; !b.full {
		b.data = append(b.data, p...)
	}
	return len(p), nil
}

// run is runIn for the exporter of a node.
func (c *Client) run(ctx context.Context, node string, args ...string) (outcome, error) {
	e, err := c.running(ctx, node)
	if err != nil {
		return outcome{}, err
	}
	return c.runIn(ctx, e, maxOutput, args...)
}

// runIn runs one of the exporter's commands in its container, and takes up to limit bytes of output. The container gives
// it the serving exporter's environment, and the flags are passed on here.
func (c *Client) runIn(ctx context.Context, e *exporter, limit int, args ...string) (outcome, error) {
	req := c.api.Post().Namespace(e.namespace).Resource("pods").Name(e.pod).SubResource("exec").
		Param("container", e.container).Param(corev1.StreamTypeStdout, "true").Param(corev1.StreamTypeStderr, "true")
	for _, word := range slices.Concat([]string{e.program}, args, e.flags) {
		req.Param(corev1.ExecCommandParam, word)
	}
	websocket, err := remotecommand.NewWebSocketExecutor(c.cfg, http.MethodGet, req.URL().String())
	if err != nil {
		return outcome{}, err
	}
	plain, err := remotecommand.NewSPDYExecutor(c.cfg, http.MethodPost, req.URL())
	if err != nil {
		return outcome{}, err
	}
	executor, err := remotecommand.NewFallbackExecutor(websocket, plain, needsSPDY)
	if err != nil {
		return outcome{}, err
	}
	ctx, cancel := c.within(ctx, execTimeout)
	defer cancel()
	stdout, stderr := boundedBuffer{limit: limit}, boundedBuffer{limit: maxMessages}
	err = executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: &stdout, Stderr: &stderr})
	exit, exited := errors.AsType[exec.CodeExitError](err)
	switch {
	case err != nil && !exited:
		return outcome{}, cause(ctx, right{"create", "pods/exec", e.namespace}.explain(err))
	case stdout.full:
		return outcome{}, fmt.Errorf("the node sent more than %d MiB", limit>>20)
	}
	return outcome{exit.Code, stdout.data, stderr.data}, nil
}
