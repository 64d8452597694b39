package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
)

// Selection chooses nodes. A node must satisfy each part that is given.
type Selection struct {
	Names    []string
	Selector string
}

// only returns the one node that is named, which spares a list of all the others. Otherwise it is empty.
func (s Selection) only() string {
	if len(s.Names) == 1 {
		return s.Names[0]
	}
	return ""
}

// nodes returns a row for each selected Linux node, with its exporter or the reason why there is none to ask.
func (c *Client) nodes(ctx context.Context, s Selection) ([]*Node, error) {
	if _, err := labels.Parse(s.Selector); err != nil {
		return nil, fmt.Errorf("--selector: %w", err)
	}
	exporters, err := c.exporters(ctx, s.only())
	if err != nil {
		return nil, err
	}
	o := metav1.ListOptions{LabelSelector: s.Selector}
	if name := s.only(); name != "" {
		o.FieldSelector = fields.OneTermEqualSelector(metav1.ObjectNameField, name).String()
	}
	unseen := map[string]bool{}
	for _, name := range s.Names {
		unseen[name] = true
	}
	var rows []*Node
	err = list(ctx, c, "", "nodes", o, func(node *corev1.Node) {
		named, info := unseen[node.Name], node.Status.NodeInfo
		linux := cmp.Or(node.Labels[corev1.LabelOSStable], info.OperatingSystem, "linux") == "linux"
		if !named && (len(s.Names) > 0 || !linux) {
			return
		}
		delete(unseen, node.Name)
		n := &Node{
			Name: node.Name, Kernel: info.KernelVersion, Zone: node.Labels[corev1.LabelTopologyZone],
			exporter: exporters[node.Name],
		}
		switch {
		case !linux:
			n.err = errors.New("not a Linux node")
		case n.exporter == nil:
			n.err = errNoExporter
		default:
			n.err, n.Pod = n.exporter.down, n.exporter.namespace+"/"+n.exporter.pod
		}
		rows = append(rows, n)
	})
	if err != nil {
		return nil, err
	}
	for name := range unseen {
		if s.Selector == "" {
			rows = append(rows, &Node{Name: name, err: errors.New("the cluster has no node of this name")})
		}
	}
	if len(rows) == 0 {
		return nil, errors.New("no Linux node matches")
	}
	return rows, nil
}
