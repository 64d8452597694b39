package fleet

import (
	"context"
	"encoding/json"
	"io"
	"net/http"

	"proxyhealth_exporter/internal/show/terminal"
)

const maxStatus = 64 << 20

// Explanation is a node's /status.
type Explanation struct {
	// JSON is the whole answer.
	JSON json.RawMessage

	status terminal.Status
}

// Explain fetches a node's /status.
func (c *Client) Explain(ctx context.Context, node string) (*Explanation, error) {
	e, err := c.running(ctx, node)
	if err != nil {
		return nil, err
	}
	ctx, cancel := c.within(ctx, 3*nodeTimeout)
	defer cancel()
	a, err := c.getByTunnel(ctx, e, "/status?format=json", maxStatus)
	if err != nil {
		return nil, err
	}
	return readExplanation(a)
}

func readExplanation(a answer) (*Explanation, error) {
	x := &Explanation{JSON: a.body}
	if a.code != http.StatusOK || json.Unmarshal(a.body, &x.status) != nil || len(x.status.Families) == 0 {
		return nil, a.unexpected()
	}
	return x, nil
}

// WriteText writes the explanation as check would, and then the node's history.
func (x *Explanation) WriteText(w io.Writer) error {
	var p terminal.Printer
	p.Status(&x.status)
	p.History(&x.status)
	_, err := p.WriteTo(w)
	return err
}
