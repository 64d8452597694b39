package fleet

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/transport/spdy"
	"k8s.io/streaming/pkg/httpstream"
)

// tunnel is one connection through a port-forward. client-go's PortForwarder would open a port on this machine for
// anyone to use, and would only log why the node refused.
type tunnel struct {
	conn    net.Conn
	streams httpstream.Connection
	// refusal gives what the node had to say, such as that nothing listens on the port.
	refusal chan string
}

// needsSPDY reports whether a WebSocket was turned down, by an old server or by a proxy. RBAC turns it down too for a
// user with only the usual right, because it counts a WebSocket as get and SPDY as create.
func needsSPDY(err error) bool {
	return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
}

func (c *Client) openTunnel(ctx context.Context, e *exporter) (*tunnel, error) {
	type result struct {
		*tunnel
		err error
	}
	done := make(chan result)
	go func() { // client-go's dialers take no context
		t, err := c.dialTunnel(e)
		select {
		case done <- result{t, err}:
		case <-ctx.Done():
			if err == nil {
				t.close()
			}
		}
	}()
	select {
	case r := <-done:
		return r.tunnel, right{"create", "pods/portforward", e.namespace}.explain(r.err)
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (c *Client) dialTunnel(e *exporter) (*tunnel, error) {
	url := c.api.Post().Namespace(e.namespace).Resource("pods").Name(e.pod).SubResource("portforward").URL()
	websocket, err := portforward.NewSPDYOverWebsocketDialerForStreaming(url, c.cfg)
	if err != nil {
		return nil, err
	}
	transport, upgrader, err := spdy.RoundTripperFor(c.cfg)
	if err != nil {
		return nil, err
	}
	client := &http.Client{Transport: transport, CheckRedirect: c.http.CheckRedirect}
	plain := spdy.NewDialerForStreaming(upgrader, client, http.MethodPost, url)
	streams, _, err := portforward.NewFallbackDialerForStreaming(websocket, plain, needsSPDY).
		Dial(portforward.PortForwardProtocolV1Name)
	if err != nil {
		return nil, err
	}

	// A forwarded connection is a pair of streams with one ID.
	var pair [2]httpstream.Stream
	for i, role := range [...]string{corev1.StreamTypeError, corev1.StreamTypeData} {
		h := http.Header{}
		h.Set(corev1.StreamType, role)
		h.Set(corev1.PortHeader, e.port)
		h.Set(corev1.PortForwardRequestIDHeader, "0")
		if pair[i], err = streams.CreateStream(h); err != nil {
			_ = streams.Close()
			return nil, err
		}
	}
	near, far := net.Pipe()
	t := &tunnel{conn: near, streams: streams, refusal: make(chan string, 1)}
	go func() { _, _ = io.Copy(pair[1], far) }()
	go func() {
		_, _ = io.Copy(far, pair[1])
		_ = far.Close()
	}()
	go func() {
		text, _ := io.ReadAll(io.LimitReader(pair[0], 1<<10))
		t.refusal <- string(text)
	}()
	return t, nil
}

// explain replaces the error of a connection that broke with the node's reason, which comes at about the same time.
func (t *tunnel) explain(err error) error {
	select {
	case text := <-t.refusal:
		if text != "" {
			return fmt.Errorf("port-forward: %s", text)
		}
	case <-time.After(time.Second):
	}
	return err
}

func (t *tunnel) close() {
	_ = t.conn.Close()
	_ = t.streams.Close()
}
