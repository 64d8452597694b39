package capture

import (
	"bytes"
	"encoding/json"
	"errors"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/yaml"
)

// This file only finds where things start and end: documents among the prompts and warnings of
// a terminal, and the items of a list. The decoder takes a whole document at a time, at twenty
// times its size, so it is given one item at a time.

// Each is matched against one line.
var (
	// JSON and KYAML are YAML's flow style.
	flowStart  = regexp.MustCompile(`^\s*\{\s*("|$|(apiVersion|kind|items|metadata|addressType): )`)
	blockStart = regexp.MustCompile(`^(apiVersion|kind|items|metadata|addressType):(\s|$)`)
	// A key in lower case tells YAML from "Warning: ..." and from prompts.
	blockKey = regexp.MustCompile(`^([a-z]\w*):(\s|$)`)
	fragment = regexp.MustCompile(`^\s*("[^"]*"\s*:|[\]}]+,?\s*$|,\s*$)|^(\s*- |\s+)[a-z]\w*:(\s|$)`)
	// kubectl prints what it could get, and one of these for what it could not.
	refused = regexp.MustCompile(`^Error from server.*\b(services|endpointslices)\b`)

	flowItems     = regexp.MustCompile(`[\s,{]"?items"?\s*:\s*$`)
	anchor        = regexp.MustCompile(`[:-] &\w`)
	yamlErrorLine = regexp.MustCompile(`line (\d+): (.*)`)
)

// span is part of a text.
type span struct {
	text       []byte
	start, end int
}

func (s span) bytes() []byte { return s.text[s.start:s.end] }

// document is an object or a list.
type document struct {
	span
	// items holds a list's items, where they could be told apart.
	items []span
}

// eachDocument finds the documents among whatever else the terminal showed.
func eachDocument(text []byte, fn func(document) error) error {
	for at := 0; at < len(text); {
		line, _, _ := bytes.Cut(text[at:], []byte{'\n'})
		var d document
		switch head := line[:min(len(line), 512)]; {
		case flowStart.Match(head):
			var closed bool
			if d, closed = flowDocument(text, at); !closed {
				return errorAt(text, len(text), "truncated: the document that starts at line %d does not end",
					lineOf(text, at))
			}
		case blockStart.Match(head):
			d = blockDocument(text, at)
		case fragment.Match(head):
			return errorAt(text, at, "truncated: this line belongs to a document whose beginning is missing")
		case refused.Match(head):
			return errorAt(text, at, "incomplete, because kubectl failed: %.200q", line)
		default:
			at += len(line) + 1
			continue
		}
		if err := fn(d); err != nil {
			return err
		}
		at = d.end
	}
	return nil
}

// flowDocument follows the brackets from start to the one that closes the first.
func flowDocument(text []byte, start int) (d document, closed bool) {
	d.text, d.start, d.end = text, start, len(text)
	depth, inItems, item := 0, false, 0
	for i := start; i < len(text); i++ {
		switch c := text[i]; c {
		case '"':
			for i++; i < len(text) && text[i] != '"'; i++ {
				if text[i] == '\\' {
					i++
				}
			}
		case '{', '[':
			if depth++; depth == 2 {
				inItems = c == '[' && d.items == nil && flowItems.Match(text[max(start, i-32):i])
			} else if depth == 3 {
				item = i
			}
		case '}', ']':
			if depth--; depth == 2 && inItems {
				d.items = append(d.items, span{text, item, i + 1})
			} else if depth == 0 {
				d.end = i + 1
				return d, true
			}
		}
	}
	return d, false
}

// blockDocument ends before the first line that can't be part of it: a separator, a
// prompt, or a top-level key that it already has, as when two commands wrote to one file.
func blockDocument(text []byte, start int) document {
	d := document{span: span{text, start, start}}
	var (
		keys = map[string]bool{"error": true} // kubectl's own
		key  string
		// dash is the column at which items start.
		dash int
	)
	for line := range bytes.Lines(text[start:]) {
		content := bytes.TrimLeft(line, " ")
		column := len(line) - len(content)
		isEntry := bytes.HasPrefix(content, []byte("- ")) || string(content) == "-\n"
		if column == 0 && !isEntry && strings.IndexByte("\t\n#", line[0]) < 0 {
			m := blockKey.FindSubmatch(line)
			if m == nil || keys[string(m[1])] {
				break
			}
			key = string(m[1])
			keys[key] = true
		}
		if key == "items" && isEntry && (d.items == nil || column == dash) {
			d.items, dash = append(d.items, span{text: text, start: d.end}), column
		}
		if d.end += len(line); key == "items" && d.items != nil {
			d.items[len(d.items)-1].end = d.end
		}
	}
	// An item can't be decoded alone if it refers to another.
	if bytes.Contains(d.bytes(), []byte(": *")) && anchor.Match(d.bytes()) {
		d.items = nil
	}
	return d
}

// envelope returns the document as JSON, without those items that were told apart.
func (d document) envelope() (json.RawMessage, error) {
	if d.items == nil {
		return d.toJSON(d.bytes())
	}
	// Blank lines take the items' place, so that an error has the right line.
	first, last := d.items[0].start, d.items[len(d.items)-1].end
	blank := bytes.Repeat([]byte{'\n'}, bytes.Count(d.text[first:last], []byte{'\n'}))
	return d.toJSON(slices.Concat(d.text[d.start:first], blank, d.text[last:d.end]))
}

// asDocument returns an item as a document of its own, since it may be a list too.
func (s span) asDocument() (document, error) {
	if c := s.text[s.start]; c == '{' || c == '[' {
		d, _ := flowDocument(s.text, s.start)
		return d, nil
	}
	data, err := s.toJSON(s.bytes())
	if err != nil {
		return document{}, err
	}
	// The item was a sequence of one.
	d, _ := flowDocument(bytes.TrimSuffix(bytes.TrimPrefix(data, []byte{'['}), []byte{']'}), 0)
	return d, nil
}

// toJSON decodes data, which has the lines of s.
func (s span) toJSON(data []byte) (json.RawMessage, error) {
	var out json.RawMessage
	err := yaml.NewYAMLOrJSONDecoder(bytes.NewReader(data), 64).Decode(&out)
	if err == nil {
		return out, nil
	}
	fault := &lineError{lineOf(s.text, s.start), strings.Join(strings.Fields(err.Error()), " ")}
	if syntax, ok := errors.AsType[yaml.JSONSyntaxError](err); ok {
		fault.line, fault.text = fault.line+lineOf(data, int(syntax.Offset)-1)-1, syntax.Err.Error()
	} else if m := yamlErrorLine.FindStringSubmatch(fault.text); m != nil {
		n, _ := strconv.Atoi(m[1])
		fault.line, fault.text = min(fault.line+n-1, lineOf(s.text, s.end-1)), m[2]
	}
	fault.text = "truncated or damaged: " + fault.text
	return nil, fault
}
