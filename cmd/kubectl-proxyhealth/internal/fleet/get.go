package fleet

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
)

// answer is an exporter's HTTP response.
type answer struct {
	code int
	body []byte
}

func fetch(client *http.Client, req *http.Request, limit int64) (answer, error) {
	req.Header.Set("Accept", "application/json")
	resp, err := client.Do(req)
	if err != nil {
		return answer{}, cause(req.Context(), err)
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, limit+1))
	if int64(len(body)) > limit {
		err = fmt.Errorf("the answer is larger than %d KiB", limit>>10)
	}
	return answer{resp.StatusCode, body}, cause(req.Context(), err)
}

// cause prefers the reason why ctx ended to the error that this led to.
func cause(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// unexpected describes an answer that is not the exporter's JSON.
func (a answer) unexpected() error {
	if a.code == http.StatusUnauthorized {
		return fmt.Errorf("the exporter wants a valid password; the pod's annotation %s names the Secret with it",
			secretAnnotation)
	}
	return fmt.Errorf("unexpected answer, HTTP %d: %.200s", a.code, strings.Join(strings.Fields(string(a.body)), " "))
}

// getByProxy asks through the API server's pod proxy, which takes one request and no more than the right to read.
func (c *Client) getByProxy(ctx context.Context, e *exporter, path string, limit int64) (answer, error) {
	path, query, _ := strings.Cut(path, "?")
	target := c.api.Get().Namespace(e.namespace).Resource("pods").
		Name(utilnet.JoinSchemeNamePort(e.scheme, e.pod, e.port)).SubResource("proxy").Suffix(path).URL()
	target.RawQuery = query
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String(), nil)
	if err != nil {
		return answer{}, err
	}
	a, err := fetch(c.http, req, limit)
	var status metav1.Status
	if err == nil && a.code != http.StatusOK && json.Unmarshal(a.body, &status) == nil && status.Kind == "Status" {
		if err = apierrors.FromObject(&status); a.code == http.StatusForbidden {
			err = right{"get", "pods/proxy", e.namespace}.explain(err)
		}
	}
	return a, err
}

// getByTunnel asks through a port-forward. Unlike the pod proxy it passes a password on, and it arrives on the node's
// loopback, where /status is served.
func (c *Client) getByTunnel(ctx context.Context, e *exporter, path string, limit int64) (answer, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, e.scheme+"://localhost"+path, nil)
	if err != nil {
		return answer{}, err
	}
	if e.secret != "" {
		l, err := c.login(ctx, e)
		if err != nil {
			return answer{}, err
		}
		req.SetBasicAuth(l.user, l.password)
	}
	t, err := c.openTunnel(ctx, e)
	if err != nil {
		return answer{}, err
	}
	defer t.close()
	a, err := fetch(&http.Client{CheckRedirect: c.http.CheckRedirect, Transport: &http.Transport{
		DialContext:       func(context.Context, string, string) (net.Conn, error) { return t.conn, nil },
		DisableKeepAlives: true,
		// The API server and the kubelet have already chosen the peer, and its certificate names no node. The pod proxy
		// does not check it either.
		TLSClientConfig: &tls.Config{InsecureSkipVerify: true},
	}}, req, limit)
	if err != nil {
		return a, cause(ctx, t.explain(err))
	}
	return a, nil
}

// login is a user of an exporter's basic authentication.
type login struct{ user, password string }

// login reads each Secret once, however many pods name it.
func (c *Client) login(ctx context.Context, e *exporter) (login, error) {
	key := e.namespace + "/" + e.secret
	c.mu.Lock()
	read := c.logins[key]
	if read == nil {
		read = sync.OnceValues(func() (login, error) {
			var s corev1.Secret
			err := c.api.Get().Namespace(e.namespace).Resource("secrets").Name(e.secret).Do(ctx).Into(&s)
			if err != nil {
				return login{}, right{"get", "secrets/" + e.secret, e.namespace}.explain(err)
			}
			l := login{string(s.Data[corev1.BasicAuthUsernameKey]), string(s.Data[corev1.BasicAuthPasswordKey])}
			if l.user == "" || l.password == "" {
				return l, fmt.Errorf("the Secret %s lacks the key username or password", key)
			}
			return l, nil
		})
		c.logins[key] = read
	}
	c.mu.Unlock()
	return read()
}
