"""The layers and number formats that techniques put into a network, and the record of where they put them."""
