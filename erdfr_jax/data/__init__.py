"""Sources of labelled images, and the protocol that cuts them into sessions."""
